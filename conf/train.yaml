# What is null here is mostly left to the protocol: see src/initlab/config/protocols.py.
defaults:
  - shared
  - _self_
  - init: he
  - activation: relu
  - model: null
  - loss: null
  - optimizer: sgd
  - dataset: mnist
  - experiment: null
  - launcher: null

protocol: null  # paper, for its datasets and fully connected networks; else fair
networks: null  # trials in each cell: 20 under paper; under fair auto, until the verdict is decided
max_networks: null  # for networks=auto: 640 under paper, 60 under fair
seed: 0  # the root of all randomness

init:
  name: null  # the name of its file in init/
  gain: null  # multiplies the initial weights; or auto
  include: []  # glob patterns of the parameter names to set; empty is all
  exclude: []
  _target_: initlab.Formula
formula:  # what init=formula draws
  name: formula
  distribution: uniform  # or normal
  scale: null  # the bound or the standard deviation, from n, m, layer and depth
activation:
  layers: null  # one for each hidden layer, as [relu,tanh]
model:
  name: null
  _target_: null  # a function that returns an nn.Module
  hidden: null  # the dataset's
  output: null  # the output layer's activation; `same` is the last hidden layer's
  norm: null  # none, batch or layer
  dropout: null
loss:
  name: null
optimizer:
  lr: null  # a number, or auto
  usual_lr: 0.001  # the learning rate under protocol=paper, near which a search begins
  momentum: null
  weight_decay: 0
  schedule: constant  # or cosine
dataset:
  optional_keys: []  # which of the optional keys below it accepts
  hidden: [40, 40]
  batch_size: null  # 100
  shuffle: null
  folds: null
  train_rows: null  # [start, stop]
  test_rows: null
  # Optional.
  path: null
  target: null
  task: null  # classification or regression, where the target leaves it open
  drop: []
  keep: []  # columns to use even if they look like IDs
  categorical: []  # columns to one-hot encode just as they stand
  decimal: null  # point or comma, where the file leaves it open
  header: null  # false: the columns are called 1, 2 and so on
  sheet: null
  encoding: null  # utf-8, unless the file has a byte-order mark
  date_format: null  # such as '%d/%m/%Y', where the file leaves it open
  group_column: null  # its rows stay on one side of a split; false also separates identical rows
  time_column: null  # the earliest rows train, and the latest test
  standardize: null  # true standardises arrays, which are otherwise used as given
  test_fraction: null
paths:  # for a sweep over several datasets that are read from local files
  census: null
  fashion_mnist: null
  table: null
  arrays: null
trainer:  # for a LightningModule, any other key is passed to its Trainer
  max_epochs: auto  # null: as many as make 250 steps
  max_steps: null  # steps, in place of epochs
  select: null  # score the last weights, or the best on the validation rows
  accelerator: auto  # a CUDA GPU if one works, else the CPU
  precision: 32  # or 64
  cuda_graphs: true  # on a GPU, replay the training step as a graph
  reproducible: true  # on a GPU, use deterministic kernels and no TF32

hydra:
  help:
    header: |
      Train networks from each initialiser's weights, and store every network's test error.

        python train.py -m init=he,nox,xavier,plutonian,self_root activation=relu,swish,tanh
        python train.py -m init=default,he,lsuv dataset=table dataset.path=FILE dataset.target=COLUMN

      The most common settings:
        metric=test_loss     what decides: also accuracy, amse or steps_to_threshold
        networks=auto        the number of trials; auto adds them until the verdict is decided
        seed=0               the root of all randomness
        study=NAME           where results are stored; the same name resumes

      initlab-diagnose takes the same keys, and figure=FILE.png. It trains nothing.
