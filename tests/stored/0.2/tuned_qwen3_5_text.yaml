model: {source: qwen3_5_text, task: causal_lm}
data: {train: chats.jsonl, val: chats_val.jsonl, loader: {batch_size: 4}}
lora: {rank: 1, layers: [0]}
optimizer: {lr: 0.01, eps: 0.0001}
scheduler: {name: exponential, gamma: 0.9}
training: {max_steps: 3, checkpoint: {save_every: 3}}
output: {dir: tuned_qwen3_5_text}

