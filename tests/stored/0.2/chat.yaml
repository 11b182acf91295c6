model: {source: base}
data: {train: train.jsonl, val: val.jsonl, loader: {batch_size: 2}}
lora: {rank: 3, dropout: 0.1, target_modules: [q_proj, down_proj]}
quantize: {bits: 4}
optimizer: {lr: 0.01}
scheduler: {name: exponential, gamma: 0.9}
training: {max_steps: 3, checkpoint: {save_every: 3}}
output: {dir: chat}
