defaults:
  - shared
  - _self_

source: null  # the study directory; or wandb; or a file of results
out: null  # report/ in the study directory
select: {}  # only the cells with these settings, as select.init=[he,nox]
names: {}  # what to call an arm, as names.he=Kaiming
claims: false  # true: judge the paper's claims even where its protocol was not followed
report: true  # false: only the printed answer, the CSV files and boxplots.png
publish: false  # true: log the figures and tables to the study's W&B group
# For a file of results.
by: null  # the columns that split it into tables
run_column: null  # the column that identifies a run; false: each row is one
paired: null  # false: runs that share a seed or fold are still treated as independent
encoding: null  # utf-8, unless the file has a byte-order mark
sheet: null
decimal: null  # point or comma

hydra:
  help:
    template: |
      Compare a study's initialisers, and write a report. Override any of these as key=value:

      $CONFIG
