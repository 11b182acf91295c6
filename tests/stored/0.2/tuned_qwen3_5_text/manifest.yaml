entrenar: '1.0'
seed: 42
model:
  source: /FOLDER/qwen3_5_text
  task: causal_lm
  device: auto
  freeze: []
data:
  train: /FOLDER/chats.jsonl
  val: /FOLDER/chats_val.jsonl
  chat_template_kwargs: {}
  max_length: 400
  ignore_columns: []
  column_types: {}
  loader:
    batch_size: 4
    shuffle: true
    drop_last: false
lora:
  enabled: true
  rank: 1
  alpha: 32.0
  dropout: 0.0
  target_modules:
  - all-linear
  layers:
  - 0
  modules_to_save: []
  use_rslora: false
  use_dora: false
  quantize_base: false
optimizer:
  name: adamw
  lr: 0.01
  weight_decay: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 0.0001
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
  dir: /FOLDER/tuned_qwen3_5_text
