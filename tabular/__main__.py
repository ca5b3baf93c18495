from tabular.cli import main

main()
