"""The speed benchmark.

`options` turns the command line into `cases`, from the lists in `plans`. `runner` executes them: each case
becomes a `workload`, which passes `verification` and then `measurement`. `results` stores the rows, and
`tables`, `plots`, `csv_export` and `comparison` report them.
"""
