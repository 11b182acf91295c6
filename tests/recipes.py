"""Recipes for the models in merging.py, and a digest of what mergekit makes of each. tests/peers checks those."""

from trials import digest

THREE = """
base_model: base
models:
  - {model: a, parameters: {weight: [0.2, 0.9, 0.4], density: [0.3, 0.8]}}
  - {model: b, parameters: {weight: [{filter: mlp, value: -0.3}, {value: 0.7}], density: 0.45}}
  - {model: c}
"""
RECIPES = {
    "linear": "merge_method: linear\nmodels: [{model: a, parameters: {weight: 3}}, {model: b}]\nparameters: {weight: 5e-1}",
    "linear with a base": "merge_method: linear\nparameters: {weight: 0.6, normalize: false}" + THREE,
    "task_arithmetic": "merge_method: task_arithmetic\nparameters: {weight: 0.6, lambda: [0.5, 1.5]}" + THREE,
    "task_arithmetic normalized": "merge_method: task_arithmetic\nparameters: {weight: 1, normalize: true}" + THREE,
    "ties": "merge_method: ties\nparameters: {weight: 0.6, density: 0.2, int8_mask: true}" + THREE,
    "ties rescaled": "merge_method: ties\nparameters: {weight: 1, rescale: true, normalize: false, lambda: 0.7}" + THREE,
    "breadcrumbs": "merge_method: breadcrumbs\nparameters: {weight: 0.6, density: 0.95, gamma: 0.1}" + THREE,
    "model_stock": "merge_method: model_stock" + THREE,
    "model_stock by row": "merge_method: model_stock\nparameters: {filter_wise: true}" + THREE,
    "multislerp": "merge_method: multislerp\nparameters: {weight: 0.6}" + THREE,
    "multislerp with no base": """
merge_method: multislerp
models: [{model: a}, {model: b, parameters: {weight: 2}}, {model: untied}]
parameters: {weight: 0.5, normalize_weights: false}""",
    "slerp": """
slices:
  - sources:
      - model: a
        layer_range: [0, 4]
      - model: b
        layer_range: [0, 4]
merge_method: slerp
base_model: b
parameters:
  t:
    - filter: self_attn
      value: [0, 0.5, 0.3, 0.7, 1]
    - filter: mlp
      value: [1, 0.5, 0.7, 0.3, 0]
    - value: 0.4 # for the rest
dtype: float32""",
    "slices with their own bases": """
merge_method: slerp
base_model: a
parameters: {t: [0.1, 0.9]}
slices:
  - sources: [{model: a, layer_range: [0, 3]}, {model: b, layer_range: [1, 4]}]
  - sources: [{model: b, layer_range: [2, 3]}, {model: c, layer_range: [0, 1]}]
    base_model: c
    parameters: {t: [{filter: layers.3.mlp, value: [0.2, 0.6]}]}""",
    "passthrough": """
merge_method: passthrough
base_model: a
slices:
  - sources: [{model: a, layer_range: [0, 3]}]
  - sources: [{model: b, layer_range: [1, 4], parameters: {scale: [{filter: layers.1.mlp, value: 0.5}]}}]""",
    "adapters": """
merge_method: task_arithmetic
base_model: base
models: [{model: base+lora1}, {model: {model: a, lora: lora2}}]
parameters: {weight: 0.8}""",
    "tokens": """
merge_method: linear
models: [{model: xy}, {model: untied, parameters: {weight: 0.2}}, {model: zy}]
parameters: {weight: 0.7}
tokenizer:
  source: xy
  pad_to_multiple_of: 64
  tokens:
    <y>: {source: zy}
    a: {source: untied, force: true}
    b: {source: {kind: zero}, force: true}
    c: {source: {kind: zero}}
    <new>: {source: {kind: model_token, model: zy, token: <z>}}
    <newer>: {source: {kind: model_token, model: untied, token_id: 7}}""",
    "tied and untied": "merge_method: slerp\nbase_model: a\nmodels: [{model: untied}]\nparameters: {t: 0.3}",
}  # fmt: skip
for method in "dare_linear", "dare_ties", "della":  # at density 1 nothing is left to chance
    RECIPES[method] = f"""
merge_method: {method}
base_model: base
models: [{{model: a, parameters: {{weight: 0.3}}}}, {{model: b, parameters: {{weight: 0.9}}}}]"""


def digest_of(weights):
    return digest([weights[name] for name in sorted(weights)])


MERGEKIT = {
    "linear": -23.27124,
    "linear with a base": 11.33867,
    "task_arithmetic": -28.26314,
    "task_arithmetic normalized": -29.05704,
    "ties": -25.41894,
    "ties rescaled": -28.01992,
    "breadcrumbs": -24.06469,
    "model_stock": -25.02311,
    "model_stock by row": -24.78745,
    "multislerp": -28.4792,
    "multislerp with no base": -122.9512,
    "slerp": -23.75085,
    "slices with their own bases": -40.79995,
    "passthrough": -142.31505,
    "adapters": -22.4399,
    "tokens": -522.64862,
    "tied and untied": 12.18475,
    "dare_linear": -21.48296,
    "dare_ties": -21.69662,
    "della": -22.76478,
}
