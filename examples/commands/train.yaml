# Teach a small chat model to turn requests into JSON commands. The rows are generated: see make_data.py.
name: commands
model: {source: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: train.jsonl, val: val.jsonl, loader: {batch_size: 8}}
lora: {rank: 16, alpha: 32, target_modules: [all-linear]}
optimizer: {name: adamw, lr: 1e-3}
scheduler: {name: cosine, warmup: {ratio: 0.1}}
training: {epochs: 1, gradient: {clip_norm: 1.0}, validation: {every: 20, metrics: [json], max_tokens: 64}}
output: {dir: ../../runs/commands, gguf: q8_0}
