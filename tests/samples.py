"""Sound files of every kind that we read, and the commands that read each."""

import bz2
import gzip
import json
import lzma
import shutil
from pathlib import Path

import numpy as np
import pandas
import yaml

import entrenar as en
from chat_rows import CALLING
from encoders import SEARCH, TAGGED
from entrenar.data.compressed import zstd
from entrenar.formats.safetensors import lazy_tensor
from entrenar.formats.sentence import Dense, DenseSettings, SentenceSettings, write_sentence_files
from entrenar.formats.weights import read_weights, write_weights
from entrenar.models.loading import ARCHITECTURES
from families import DECODERS, ENCODERS, MODERN
from support import WORDS, chat, chats, disturb, tiny_model, tiny_tokenizer, write_rows

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
LOW_BITS = "q2_k", "q3_k_m", "iq4_xs"
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 200, "rope_theta": 500.0}
TUNE = {
    "name": "tune", "seed": 1, "model": {"source": "llama"},
    "data": {"train": "chat.jsonl", "val": "chat.jsonl", "max_length": 64, "loader": {"batch_size": 2, "shuffle": True}},
    "lora": {"rank": 2, "alpha": 4, "dropout": 0.1, "target_modules_pattern": ".*[qv]_proj", "layers": [0]},
    "optimizer": {"name": "adamw", "lr": 0.01, "betas": [0.9, 0.99], "param_groups": [{"params": "*lora_B*", "lr": 0.1}]},
    "scheduler": {"name": "cosine", "warmup": {"steps": 1, "start_lr": 0.001}},
    "training": {
        "max_steps": 3, "gradient": {"accumulation_steps": 2, "clip_norm": 1.0}, "validation": {"every": 1},
        "checkpoint": {"save_every": 2, "save_best": True}, "early_stopping": {"patience": 5, "min_delta": 0.0},
        "mixed_precision": {"dtype": "float16", "loss_scale": "dynamic"},
    },
}  # fmt: skip
MANIFESTS = {
    "tune": TUNE,
    "table": {
        "model": {"architecture": {"type": "sequential", "layers": [8]}}, "optimizer": {"name": "sgd", "momentum": 0.9},
        "data": {"source": "rows.csv", "output_column": "kind", "split": {"val": 0.25}, "column_types": {"size": "numeric"}},
        "scheduler": {"name": "one_cycle", "pct_start": 0.3}, "training": {"epochs": 1},
    },
    "classify": {
        "model": {"source": "bert"}, "lora": {"rank": 2}, "scheduler": {"name": "step", "step_size": 2, "gamma": 0.5},
        "data": {"train": "rows.csv", "input_column": "note", "output_column": "kind"},
    },
    **{
        name: {"model": {"source": "llama"}, "data": {"train": "pairs.jsonl"}, "lora": {"rank": 2}, section: settings}
        for name, section, settings in [
            ("dpo", "preference", {"loss_type": "robust", "label_smoothing": 0.1}), ("kto", "preference", {"method": "kto", "beta": 0.2}),
            ("grpo", "grpo", {"rewards": ["rouge_l"], "reward_weights": [2.0], "num_generations": 2, "max_tokens": 2}),
        ]
    },
    **{
        name: {"model": {"source": source, "task": task}, "data": {"train": rows, "val": rows}, **more}
        for name, source, task, rows, more in [
            ("search", "sentences", "embedding", "search.jsonl", {"embedding": {"scale": 10.0, "query_prompt": "red "}}),
            ("rerank", "wordpiece", "reranking", "search.jsonl", {}), ("tags", "wordpiece", "multi_label", "tagged.jsonl", {}),
        ]
    },
    "distil": {
        "model": {"architecture": {"type": "transformer", "num_hidden_layers": 1, "vocab_size": 307, **SIZES}},
        "data": {"tokenizer": "llama", "max_length": 64}, "quantize": {"bits": 8, "granularity": "per_group", "group_size": 16},
        "distillation": {"teacher": {"source": "llama"}, "temperature": 2.0, "alpha": 0.5},
        "training": {"max_steps": 2, "curriculum": [{"data": "chat.jsonl", "until_step": 1}, {"data": "chat.jsonl"}]},
    },
}  # fmt: skip
_WEIGHT = [{"filter": "mlp", "value": [0.2, 0.8]}, {"value": 0.5}]
RECIPES = {
    "ties": {
        "merge_method": "dare_ties", "base_model": "llama", "dtype": "bfloat16", "tokenizer_source": "union",
        "models": [{"model": m, "parameters": {"weight": _WEIGHT, "density": 0.5}} for m in ("shards", "llama+lora")],
        "parameters": {"normalize": True, "lambda": 1.0}, "chat_template": "auto",
    },
    "slices": {
        "merge_method": "slerp", "base_model": "llama", "parameters": {"t": _WEIGHT},
        "slices": [{"sources": [{"model": m, "layer_range": [at, 2]} for m in ("llama", "shards")]} for at in (0, 1)],
    },
}  # fmt: skip


# It has no [otlp] and no export_path, so that no damage can send or write anything beyond the fuzzer's folder.
BUDGETS = """
assertion = [
    {name = "a", type = "critical_path", max_duration_ms = 1e9}, {name = "b", type = "span_count", max_spans = 9000},
    {name = "c", type = "memory_usage", max_bytes = 1e12, tracking_mode = "rss", fail_on_violation = false},
    {name = "d", type = "anti_pattern", pattern = "TightLoop", threshold = 1.0, enabled = true},
    {name = "e", type = "anti_pattern", pattern = "GodProcess"},
]
lamport_clock = {enabled = true, env_var = "CLOCK", propagate_across_fork = true}
compression = {algorithm = "rle", min_file_size_kb = 1000}
ci = {fail_fast = false, export_format = "json", compare_with_baseline = true}

[semantic_equivalence]
baseline_dir = "golden"
min_confidence = 0.9
check_write_patterns = true
check_file_operations = true
check_output_correctness = true
expected_speedup_min = 0.5
expected_speedup_max = 2.0
"""


def _models():
    for kind in "qwen3", "gemma3_text", "gpt2", "bert":
        model = ARCHITECTURES[kind]((DECODERS | ENCODERS)[kind])
        model.tokenizer = tiny_tokenizer()
        en.export.save_model(model, kind)
    for name, seed in ("llama", 0), ("shards", 1):
        en.export.save_model(
            tiny_model(seed, **SIZES, head_dim=8, rope_parameters=YARN | {"beta_fast": 32.0}), name, "bf16"
        )
    for name in "llama", "qwen3", "gemma3_text", "gpt2", "bert":  # a key must be there to be damaged
        config, settings = Path(name, "config.json"), en.load_model(name).settings.model_dump(mode="json")
        usual = {"eos_token_id": 1, "pad_token_id": 0} | {"id2label": {"0": "a", "1": "b"}} | settings
        usual.pop("rope_parameters" if name == "gemma3_text" else "", None)
        config.write_text(json.dumps(usual | json.loads(config.read_text())))
    tensors = {name: lazy_tensor(tensor) for name, tensor in read_weights(Path("shards")).items()}
    write_weights(Path("shards"), tensors, 40_000)
    Path("shards/model.safetensors").unlink()
    en.export.export_model(en.load_model("llama"), "packed", "int4")
    en.export.export_model(en.load_model("llama"), "llama.gguf", "q8_0")
    en.export.export_model(en.load_model("gemma3_text"), "gemma.gguf", "f16")
    en.lora.save(disturb(en.lora.apply(en.load_model("llama"), 2, layers=[1])), "lora")
    base = en.quant.quantize_model(en.load_model("llama"), "int4")
    options = {
        "target_modules": ["q_proj", "embed_tokens"],
        "modules_to_save": ["model.norm"],
        "use_dora": True,
    }
    en.lora.save(en.lora.apply(base, 2, **options), "dora")
    for config in Path("lora/adapter_config.json"), Path("dora/adapter_config.json"):
        changes = {
            "base_model_name_or_path": "llama",
            "rank_pattern": {"q_proj": 2},
            "alpha_pattern": {"q_proj": 3},
        }
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))


def _families():
    for kind in MODERN:
        model = ARCHITECTURES[kind](DECODERS[kind])
        model.tokenizer = tiny_tokenizer()
        en.export.save_model(model, kind)
        en.export.export_model(model, f"{kind}.gguf", "f16")
    en.lora.save(disturb(en.lora.apply(en.load_model("qwen3_moe"), 2)), "experts")
    wide = tiny_model(hidden_size=256, intermediate_size=32, num_hidden_layers=1)
    for type in LOW_BITS:
        en.export.export_model(wide, f"{type}.gguf", type)


def _encoders():
    for kind in "xlm-roberta", "mpnet", "modernbert":
        model = ARCHITECTURES[kind](ENCODERS[kind])
        model.tokenizer = tiny_tokenizer()
        en.export.save_model(model, kind)
    shutil.copytree("bert", "wordpiece", ignore=shutil.ignore_patterns("tokenizer*", "*.jinja"))
    Path("wordpiece/vocab.txt").write_text(
        "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##s", *WORDS])
    )
    Path("wordpiece/tokenizer_config.json").write_text(
        '{"do_lower_case": true, "unk_token": "[UNK]", "strip_accents": null}'
    )
    en.export.export_model(en.load_model("wordpiece"), "vectors.gguf", "f16")
    dense = Dense(
        DenseSettings(in_features=36, out_features=8, bias=False), {"linear.weight": np.eye(8, 36, dtype="f")}
    )
    settings = SentenceSettings(prompts={"query": "red "}, max_seq_length=16)
    write_sentence_files(Path(shutil.copytree("wordpiece", "sentences")), settings, [dense, None], 36)


def _data():
    for name, rows in ("search", SEARCH[:8]), ("tagged", TAGGED[::5]):
        write_rows(f"{name}.jsonl", rows)
        pandas.DataFrame(rows).to_csv(f"{name}.csv", index=False)
    write_rows("chat.jsonl", [*chats(3), chat("red", "cat", "dog", "runs") | {"tools": [{"name": "f"}]}])
    write_rows("mixed.jsonl", [
        {"input_ids": [5, 6, 7], "labels": [-100, 6, 7], "attention_mask": [1, 1, 1]}, {"text": "red cat"},
        {"instruction": "red", "input": "cat", "output": "runs"}, {"prompt": "red", "completion": "cat"},
        {"conversations": [{"from": "human", "value": "red"}, {"from": "gpt", "value": [{"type": "text", "text": "cat"}]}]},
    ])  # fmt: skip
    write_rows("pairs.jsonl", [
        {"prompt": "red", "chosen": "cat", "rejected": "dog"},
        {"instruction": "red", "history": [["a", "b"]], "chosen": "cat", "rejected": "dog"},
        {"chosen": chat("red", "cat")["messages"], "rejected": chat("red", "dog")["messages"]},
        {"conversations": [{"from": "human", "value": "red"}],
         "chosen": {"from": "gpt", "value": "cat"}, "rejected": {"from": "gpt", "value": "a"}},
    ])  # fmt: skip
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"x": "red"}'}}
    tool = {
        "type": "function",
        "function": {"name": "f", "parameters": {"type": "object", "properties": {"x": {"type": "string"}}}},
    }
    calls = [
        {"tools": [tool], "system": "red", "chat_template_kwargs": {"enable_thinking": True}, "messages": [
            {"role": "user", "content": [{"type": "text", "text": "red", "train": False}], "name": "cat"},
            {"role": "assistant", "content": None, "tool_calls": [call], "weight": 1},
            {"role": "tool", "tool_call_id": "a", "content": {"x": 1}},
            {"role": "assistant", "content": "cat", "reasoning_content": "dog"},
        ]},
        {"tools": json.dumps([tool]), "conversations": [
            {"from": "human", "value": "red"}, {"from": "function_call", "value": json.dumps(call["function"])},
            {"from": "observation", "value": "dog"},
            {"from": "gpt", "value": "cat", "train_detail": [{"begin_offset": 0, "end_offset": 1, "train": True}]},
        ]},
        {"prompt": [{"role": "user", "content": "red"}], "completion": [{"role": "assistant", "content": "<think>dog</think>cat"}]},
        {"instruction": "red", "context": "dog", "response": "cat", "history": [["dog", "runs"]], "label": True},
        {"segments": [{"text": "red", "label": False}, {"text": " cat", "label": True}]},
        {"input_ids": [5, 6, 7, 8], "completion_mask": [0, 1, 0, 1], "seq_lengths": [2, 2], "position_ids": [0, 1, 0, 1]},
    ]  # fmt: skip
    write_rows("calls.jsonl", calls)
    pandas.DataFrame(calls[:2]).to_csv("calls.csv")
    Path("calls.jinja").write_text(CALLING)
    Path("chat.json").write_text(json.dumps(chats(3), indent=1))
    Path("plain.txt").write_text(" ".join(WORDS) + "\n\n" + " ".join(WORDS))
    rows = [
        {
            "size": 1.5 * i,
            "sold": f"2020-01-{i + 1:02}",
            "colour": WORDS[i % 3],
            "note": f"{word} cat {i}",
            "kind": "ab"[i % 2],
        }
        for i, word in enumerate(WORDS)
    ]
    write_rows("rows.jsonl", rows)
    pandas.DataFrame(rows).to_csv("rows.csv", index=False)
    pandas.DataFrame(rows).to_parquet("rows.parquet")
    pandas.DataFrame(rows).to_excel("rows.xlsx", index=False)
    for ending, codec in ("gz", gzip), ("zst", zstd), ("bz2", bz2), ("xz", lzma):
        Path(f"rows.csv.{ending}").write_bytes(codec.compress(Path("rows.csv").read_bytes()))


class _Stop(en.training.Callback):
    def on_step(self, trainer, record):
        if trainer.step == 3:
            raise KeyboardInterrupt


def make_samples(command):
    """Fill the working folder."""
    en.manual_seed(0)
    _models()
    _families()
    _encoders()
    _data()
    for name, settings in (MANIFESTS | RECIPES).items():
        Path(f"{name}.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(settings))))
    for name in "table", "classify", "tune", "tags":
        command(f"train {name}.yaml --set output.dir={name}")
    Path("budgets.toml").write_text(BUDGETS)
    command(f"{_CHECK} --record-golden")
    command("export llama --adapter lora --adapter-only -o lora.gguf")
    try:
        en.train("tune.yaml", ["output.dir=stopped"], callbacks=[_Stop()])
    except KeyboardInterrupt:
        shutil.copytree("stopped", "stopped.kept")


def _uses(model, *more):
    return [
        f"inspect {model}",
        f"eval {model} --data chat.jsonl",
        f"generate {model} cat --max-tokens 2",
        *more,
    ]


def _scores(model, data="rows.csv"):
    return [f"eval {model} --data {data}", f"predict {model} --data {data} -o out/rows.csv"]


def _embeds(model):
    return [
        f"inspect {model}",
        f"embed {model} --data plain.txt -o out/v.npy",
        f"eval {model} --data search.jsonl",
    ]


_CHECK, _DRY_RUN = "check tune --budgets budgets.toml", "train table.yaml --set data.source={} --dry-run"
_CALLS = "train tune.yaml --set data.train={} --set data.chat_template=calls.jinja --set data.max_length=400 --dry-run"
_TO_GGUF, _MERGE = "export llama -o out/m.gguf", "merge shards llama -o out/m"
# For each reader: the files to damage, as patterns, and the commands to run then.
READERS = {
    "safetensors": [
        ("llama/*.safetensors", _uses("llama", _TO_GGUF, _MERGE)),
        ("shards/model*", _uses("shards")),
        ("packed/*.safetensors", _uses("packed")),
        ("gpt2/*.safetensors", _uses("gpt2")),
        ("classify/adapter/*.safetensors", _scores("classify")),
        ("table/model/*.safetensors", _scores("table")),
    ],
    "config": [
        ("llama/config.json", _uses("llama", _TO_GGUF, _MERGE)),
        *[(f"{name}/config.json", _uses(name)) for name in ("qwen3", "gemma3_text", "gpt2", "packed")],
        ("bert/config.json", ["inspect bert", *_scores("classify")]),
        ("table/model/config.json", ["inspect table/model", *_scores("table")]),
    ],
    "tokenizer": [
        ("llama/tokenizer.json", _uses("llama", _TO_GGUF, _MERGE)),
        ("llama/*_config.json llama/*.jinja", _uses("llama", _TO_GGUF)),
        ("classify/adapter/tokenizer.json", _scores("classify")),
    ],
    "gguf": [
        *[(name, _uses(name, f"export {name} -o out/m")) for name in ("llama.gguf", "gemma.gguf")],
        ("lora.gguf", ["inspect lora.gguf", "eval llama --adapter lora.gguf --data chat.jsonl"]),
    ],
    "families": [
        *[(f"{name}/config.json", _uses(name, f"export {name} -o out/m.gguf")) for name in MODERN],
        *[(f"{name}.gguf", _uses(f"{name}.gguf")) for name in (*MODERN, *LOW_BITS)],
        ("experts/adapter_*", _uses("experts", "export experts -o out/m")),
    ],
    "adapter": [
        ("lora/adapter_*", _uses("lora", "merge lora llama -o out/m", "export lora --adapter-only -o out/a.gguf")),
        ("dora/adapter_* dora/base_*", _uses("dora", "export dora -o out/m")),
        ("classify/adapter/head.json classify/adapter/adapter_config.json", _scores("classify")),
    ],
    "data": [
        *[(name, [f"inspect {name}", f"eval llama --data {name}"]) for name in ("chat.jsonl", "mixed.jsonl", "chat.json", "plain.txt")],
        *[
            (name, [f"inspect {name}", *_scores("table", name), _scores("classify", name)[0], _DRY_RUN.format(name)])
            for name in ("rows.csv", "rows.jsonl", "rows.parquet")
        ],
    ],
    "questions": [
        (name, [f"{use} llama --data {name} --limit 4 --max-tokens 2"
                for use in ("eval --metrics rouge_l,tool_call", "predict -o out/a.csv")])
        for name in ("chat.jsonl", "pairs.jsonl", "calls.jsonl", "calls.csv")
    ],
    "encoders": [
        *[(f"{name}/config.json", _embeds(name)) for name in ("xlm-roberta", "mpnet", "modernbert")],
        ("sentences/modules.json sentences/*_*.json sentences/*_*/*", [*_embeds("sentences"), "export sentences -o out/m"]),
        ("wordpiece/vocab.txt wordpiece/tokenizer_config.json", [*_embeds("wordpiece"), "export wordpiece -o out/m.gguf"]),
        ("vectors.gguf", _embeds("vectors.gguf")),
        ("tags/model/config.json", _scores("tags", "tagged.jsonl")),
    ],
    "matches": [
        *[
            (name, [f"train {task}.yaml --set data.train={name} --dry-run" for task in ("search", "rerank")]
             + [f"eval sentences --data {name}"])
            for name in ("search.jsonl", "search.csv")
        ],
        *[(name, [f"train tags.yaml --set data.train={name} --dry-run", *_scores("tags", name)])
          for name in ("tagged.jsonl", "tagged.csv")],
    ],
    "judged": [("pairs.jsonl", [f"train {name}.yaml --dry-run" for name in ("dpo", "kto", "grpo")])],
    "calls": [(name, [f"inspect {name}", _CALLS.format(name)]) for name in ("calls.jsonl", "calls.csv")],
    "compressed": [
        (name, [f"inspect {name}", *_scores("table", name)])
        for name in ("rows.xlsx", "rows.csv.gz", "rows.csv.zst", "rows.csv.bz2", "rows.csv.xz")
    ],
    "manifest": [(f"{name}.yaml", [f"validate {name}.yaml", f"train {name}.yaml --dry-run"]) for name in MANIFESTS],
    "recipe": [(f"{name}.yaml", [f"merge {name}.yaml -o out/m"]) for name in RECIPES],
    "checkpoint": [
        (f"stopped/{files}", ["train tune.yaml --set output.dir=stopped --resume"])
        for files in ("checkpoints/step-2/*", "checkpoints/step-2/state.json", "[ms]*.*")
    ],
    "trace": [("tune/trace.json tune/metrics.jsonl golden/*.json", [_CHECK, "check tune --trace out/all.json"])],
    "budgets": [("budgets.toml", [_CHECK])],
    "run": [("tune/[ms]*.*", ["compare tune classify","inspect tune", "monitor tune --once", "eval tune --data chat.jsonl"])],
}  # fmt: skip
