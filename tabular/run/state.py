"""The content of run.json."""

from typing import Any, Literal

from pydantic import BaseModel, field_serializer, field_validator

from tabular.config import TrainOptions
from tabular.data.split.plan import SplitPlan
from tabular.model.hyperparameters import Hyperparameters
from tabular.results import TrainResult
from tabular.run.migrations import FORMAT_VERSION
from tabular.scores import ValidationDetails


class WarmStartState(BaseModel):
    """How the warm-start model, which the run stores as step 0, relates to the run's label."""

    has_same_label: bool
    added_classes: list[str]  # those that only the new data has
    threshold: float | None

    @property
    def can_be_final_model(self) -> bool:
        """Whether the model predicts every class, so that it can be kept without a comparison."""
        return self.has_same_label and not self.added_classes


class RunState(BaseModel):
    """A run's settings, status and result."""

    format_version: int = FORMAT_VERSION
    status: Literal["training", "finished", "failed"] = "training"
    options: TrainOptions  # as given, with None where a default was chosen from the data
    hyperparameters: Hyperparameters
    split: SplitPlan
    input_source: Literal["text", "cache"]
    file_fingerprints: list[str] | None  # if the data files match, they need not be read
    digests: list[int]  # of the training and evaluation rows
    columns_are_fixed: bool = False  # the data is read with the stored schema, not inferred
    warm_start: WarmStartState | None = None  # also None in a run from format 1 or 5
    extension_step: int = 0  # early stopping counts evaluations from this step
    result: TrainResult
    details: ValidationDetails = ValidationDetails()

    @field_validator("options", mode="before")
    @classmethod
    def _parse_options(cls, options: Any) -> Any:
        if not isinstance(options, dict):
            return options
        # Not in pydantic's JSON mode, which rejects the Path that an option's validator returns.
        return TrainOptions(**{name: value for name, value in options.items() if value is not None})

    @field_serializer("options")
    def _serialize_options(self, options: TrainOptions) -> dict[str, Any]:
        return options.model_dump(mode="json", exclude={"model_dir"})  # a run can be moved

    @property
    def resolved_options(self) -> TrainOptions:
        """`options` with the values that training chose, which reproduce the run."""
        resolved = self.hyperparameters.model_dump(include=set(TrainOptions.model_fields))
        resolved["input"] = self.input_source
        resolved["eval_fraction"] = self.split.fraction or None
        resolved["epochs"] = None  # max_steps replaces it
        return self.options.model_copy(update=resolved)
