"""Classification metrics, accumulated in bounded memory."""
