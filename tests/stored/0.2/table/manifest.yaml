entrenar: '1.0'
seed: 42
model:
  architecture:
    type: sequential
    layers:
    - 5
  task: regression
  device: auto
  freeze: []
data:
  source: /FOLDER/table.csv
  split:
    train: 0.9
    val: 0.1
    test: 0.0
    stratify: false
    seed: 42
  chat_template_kwargs: {}
  output_column: price
  ignore_columns: []
  column_types:
    size: numeric
    colour: categorical
    sold: date
    price: target
  loader:
    batch_size: 8
    shuffle: true
    drop_last: false
optimizer:
  name: adamw
  lr: 0.001
  weight_decay: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  amsgrad: false
  param_groups: []
scheduler:
  name: constant
  factor: 1.0
  total_iters: 5
training:
  max_steps: 3
  gradient:
    accumulation_steps: 1
  validation: {}
  deterministic: false
  benchmark: false
  curriculum: []
monitoring:
  alerts: []
  cost: {}
output:
  dir: /FOLDER/table
