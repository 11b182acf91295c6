entrenar: '1.0'
seed: 42
model:
  source: /FOLDER/base
  task: causal_lm
  device: auto
  freeze: []
data:
  train: /FOLDER/train.jsonl
  val: /FOLDER/val.jsonl
  chat_template_kwargs: {}
  max_length: 400
  ignore_columns: []
  column_types: {}
  loader:
    batch_size: 2
    shuffle: true
    drop_last: false
lora:
  enabled: true
  rank: 3
  alpha: 32.0
  dropout: 0.1
  target_modules:
  - q_proj
  - down_proj
  modules_to_save: []
  use_rslora: false
  use_dora: false
  quantize_base: false
quantize:
  enabled: true
  bits: 4
  scheme: symmetric
  granularity: per_group
  group_size: 32
  exclude: []
optimizer:
  name: adamw
  lr: 0.01
  weight_decay: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  amsgrad: false
  param_groups: []
scheduler:
  name: exponential
  gamma: 0.9
training:
  max_steps: 3
  gradient:
    accumulation_steps: 1
  checkpoint:
    save_every: 3
    save_best: false
    metric: loss
    mode: min
  validation: {}
  deterministic: false
  benchmark: false
  curriculum: []
monitoring:
  alerts: []
  cost: {}
output:
  dir: /FOLDER/chat
