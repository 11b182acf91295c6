"""Every key of the manifest changes what a run does. Each case runs a job without its key, and then with it."""

import json
import re
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

import entrenar as en
import support
from encoders import SEARCH
from entrenar.manifest import Manifest
from entrenar.manifest.fields import section_in
from support import CHATML, chats, disturb, tiny_tokenizer, write_rows

TABLE = "model={architecture: {type: sequential}}; lora=null; data={source: table.csv, output_column: kind}"
NEW = "model={architecture: {type: transformer, hidden_size: 16, num_hidden_layers: 1}}; lora=null; data={train: book.txt}"
PLATEAU = "optimizer.lr=1e-5; training.epochs=8; scheduler={name: plateau, patience: 1, threshold: 0.01}"
STOPPING = "training.epochs=5; training.early_stopping={patience: 1}"
BEST = "training.epochs=3; training.checkpoint.save_best=true"
STAGES = "training={max_steps: 5, curriculum: [{data: [val.jsonl, train.jsonl], until_step: 2}]}"
FOLDS = f"{TABLE}; training.validation.cross_validation.folds=2"
JUDGED = "data={train: judged.jsonl, loader: {batch_size: 4}}"
GRPO = "training.max_steps=2; grpo={rewards: rewards.py:length, num_generations: 2, max_tokens: 4}"
SEARCHING = "model.task=embedding; training.max_steps=1; data={train: search.jsonl}"
ALERT = "monitoring.alerts=[{condition: exploding_gradient}]"
STALL = "optimizer.lr=0; training.epochs=3; monitoring.alerts=[{condition: stall, patience: 8}]"

# What both runs set, and then the settings to try one at a time.
CASES = {
    "": """seed=1; name=x; version=1.10; description=x; output.dir=elsewhere; model.source=other; model.freeze=layers.0;
        data.train=val.jsonl; data.val=train.jsonl; data.test=val.jsonl; data.max_length=20; data.tokenizer=tokenizer;
        data.loader.batch_size=3; data.loader.shuffle=false; data.loader.drop_last=true; data.loader.token_budget=40;
        lora.enabled=false; lora.rank=2; lora.alpha=1; lora.dropout=0.1; lora.target_modules=q_proj; lora.layers=1;
        lora.target_modules_pattern=.*mlp.*; lora.modules_to_save=lm_head; lora.use_rslora=true;
        lora.use_dora=true; distillation.teacher.source=other; lora.init_from=adapter;
        optimizer.name=Adam; optimizer.name=SGD; optimizer.name=RMSprop; optimizer.name=Adagrad; optimizer.name=LAMB;
        optimizer.lr=1e-4; optimizer.weight_decay=1; optimizer.betas=[0.5, 0.5]; optimizer.eps=0.1;
        scheduler.name=linear; scheduler.name=cosine_annealing; scheduler.name=one_cycle; scheduler.factor=0.5;
        scheduler.warmup.steps=2; scheduler.warmup.ratio=0.5; training.epochs=2; training.max_steps=4;
        training.gradient.accumulation_steps=2; training.gradient.clip_norm=0.1; training.gradient.clip_value=0.01;
        training.mixed_precision.enabled=true; training.checkpoint.save_every=1; training.validation.every=1;
        training.validation.metrics=[perplexity, accuracy]; monitoring.tracking.backend=TensorBoard""",
    "training.max_steps=1; training.validation={metrics: rouge_l, max_tokens: 40}": "training.validation.max_tokens=1",
    "training.max_steps=1": "lora.quantize_base=true; quantize.enabled=true; output.gguf=f16",
    "training.max_steps=1; model.source=wide; output.gguf=q4_0": "output.calibrate=false",
    "training.max_steps=1; lora.quantize_base=true": "lora.quant_type=int8; lora.double_quantize=false",
    "training.max_steps=1; quantize={}": """quantize.bits=8; quantize.scheme=asymmetric; quantize.granularity=per_channel;
        quantize.granularity=per_tensor; quantize.group_size=8; quantize.exclude=mlp; quantize.qat.enabled=true""",
    "training.max_steps=1; quantize.calibration={}": """quantize.calibration.samples=2; quantize.calibration.method=mse;
        quantize.calibration.method=moving_average; quantize.calibration.method=percentile""",
    "training.max_steps=1; quantize.calibration.method=percentile": "quantize.calibration.percentile=95",
    "quantize.qat={}": "quantize.qat.observer=moving_average; quantize.qat.observer=percentile",
    SEARCHING: "embedding.scale=5; embedding.query_prompt=red; embedding.document_prompt=red; data.pair_column=negative",
    f"{SEARCHING}; data.train=scored.jsonl": "embedding.loss=mse",
    f"{TABLE}; data.source=flags.csv": "training.class_weights=balanced; training.class_weights={a b: 3}; data.label_separator=' '",
    f"{TABLE}; data={{source: flags.csv, label_columns: [x, y]}}": "data.label_columns=[x, z]",
    "data={train: pairs.jsonl}": "data.input_column=q",
    "data={train: pairs.jsonl, input_column: q}": "data.output_column=a",
    "distillation.teacher.source=other": """distillation.enabled=false; distillation.temperature=1; distillation.alpha=0.9;
        distillation.top_k=3; distillation.layers.enabled=true""",
    "distillation={teacher: other, on_policy: 0.5, max_tokens: 3}": "distillation.on_policy=1; distillation.max_tokens=1",
    f"{JUDGED}; preference={{}}": """preference.method=orpo; preference.method=simpo; preference.method=kto; preference.beta=1;
        preference.loss_type=hinge; preference.loss_type=ipo; preference.enabled=false""",
    f"{JUDGED}; preference.loss_type=robust": "preference.label_smoothing=0.2",
    f"{JUDGED}; preference.method=simpo": "preference.label_smoothing=0.2; preference.simpo_gamma=0",
    f"{JUDGED}; preference.method=kto": "preference.desirable_weight=2; preference.undesirable_weight=2",
    GRPO: """grpo.enabled=false; grpo.rewards=exact_match; grpo.reward_weights=-1; grpo.num_generations=3; grpo.max_tokens=3;
        grpo.temperature=0.5; grpo.top_p=0.5; grpo.top_k=9; grpo.beta=1; grpo.scale_rewards=batch; grpo.scale_rewards=none;
        grpo.loss_type=grpo; grpo.loss_type=dr_grpo; grpo.mask_truncated_completions=true""",
    f"{GRPO}; training.mixed_precision.dtype=bfloat16": "grpo.epsilon=1e-5; grpo.epsilon_high=1e-5",
    "distillation={teacher: other, layers: {}}": """distillation.layers.pairs=[[1, 0]]; distillation.layers.loss=mse;
        distillation.layers.weight=2; distillation.layers.progressive=false""",
    "distillation.teachers=[other, adapter, {source: third}]": """distillation.teachers.2.weight=3;
        distillation.teachers.2.source=other""",
    f"{NEW}; data={{train: spelt.csv, input_column: note}}": "data.encoding=cp1251; data.limit=9",
    f"{NEW}; data={{train: spelt.csv, columns: [text, a, b]}}": "data.columns=[a, text, b]",
    f"{TABLE}; data.source=spelt.csv": "data.decimal=comma; data.exact_labels=true",
    "data.chat_template=tokenizer": "data.chat_template=other",
    "data.chat_template=greeting.jinja": "data.chat_template_kwargs={greeting: hello}",
    f"{TABLE}; data.source=fewer.csv": "data.ignore_columns=colour",
    "data={train: pairs.txt}": "data.format=jsonl",
    "optimizer.betas=[0.5, 0.1]": "optimizer.amsgrad=true",
    "optimizer={name: sgd, momentum: 0.5}": "optimizer.momentum=0.9; optimizer.nesterov=true; optimizer.dampening=0.5",
    "optimizer.name=rmsprop": "optimizer.alpha=0.5; optimizer.centered=true; optimizer.momentum=0.5",
    "optimizer.param_groups=[{params: lora_B, lr: 0.1}]": """optimizer.param_groups.0.params=*.mlp.*;
        optimizer.param_groups.0.lr=0.2; optimizer.param_groups.0.weight_decay=1""",
    "scheduler.warmup.steps=2": "scheduler.warmup.start_lr=0.001",
    "scheduler.name=linear": "scheduler.start_factor=0.5; scheduler.end_factor=0.5; scheduler.total_iters=9",
    "scheduler.name=cosine": "scheduler.T_max=9; scheduler.eta_min=0.001",
    "scheduler={name: step, step_size: 2}": "scheduler.step_size=1; scheduler.gamma=0.5",
    "scheduler={name: exponential, gamma: 0.9}": "scheduler.gamma=0.5",
    "scheduler.name=one_cycle; training.epochs=3": """scheduler.max_lr=0.1; scheduler.total_steps=20; scheduler.pct_start=0.5;
        scheduler.anneal_strategy=linear; scheduler.cycle_momentum=false; scheduler.base_momentum=0.5;
        scheduler.max_momentum=0.5; scheduler.div_factor=2; scheduler.final_div_factor=2""",
    PLATEAU: """scheduler.factor=0.5; scheduler.patience=2; scheduler.threshold=0; scheduler.cooldown=1;
        scheduler.min_lr=5e-6; scheduler.metric=accuracy""",
    f"{PLATEAU}; optimizer.lr=1e-3; scheduler.threshold=0.05": "scheduler.threshold_mode=abs",
    f"{PLATEAU}; scheduler.threshold=0": "scheduler.mode=max",
    "training.mixed_precision={}": """training.mixed_precision.dtype=float16; training.mixed_precision.dtype=auto;
        training.mixed_precision.dtype=int8""",
    "training.mixed_precision={dtype: float16, loss_scale: 2}": """training.mixed_precision.loss_scale=static;
        training.mixed_precision.loss_scale=dynamic; training.mixed_precision.loss_scale=8""",
    "training.checkpoint.save_every=1": "training.checkpoint.keep_last=1",
    "training.epochs=3; training.checkpoint.mode=max": "training.checkpoint.save_best=true",
    BEST: "training.checkpoint.mode=max; training.checkpoint.metric=accuracy",
    STOPPING: "training.early_stopping.mode=max; training.early_stopping.min_delta=9; training.early_stopping.metric=accuracy",
    f"{STOPPING}; optimizer.lr=0": "training.early_stopping.enabled=false; training.early_stopping.patience=2",
    "training.epochs=2": "training.validation.every_epoch=false",
    STAGES: """training.curriculum.0.until_step=4; training.curriculum.0.data=[{path: val.jsonl, weight: 3}, train.jsonl]""",
    "training.curriculum=[{data: [{path: val.jsonl}, {path: train.jsonl}]}]": """training.curriculum.0.data.0.weight=3;
        training.curriculum.0.data.0.path=train.jsonl""",
    ALERT: "monitoring.alerts.0.threshold=0.01",
    f"{ALERT}; monitoring.alerts.0.threshold=0.01": "monitoring.alerts.0.condition=stall; monitoring.alerts.0.action=halt",
    STALL: "monitoring.alerts.0.patience=1",
    TABLE: """model.architecture.layers=[5]; model.task=regression; data.source=fewer.csv; data.output_column=x;
        data.input_column=x; data.column_types={colour: ignore}; data.split.train=0.5; data.split.val=0.3;
        data.split.test=0.2; data.split.stratify=true; data.split.stratify=kind; data.split.seed=1""",
    FOLDS: """training.validation.cross_validation.folds=3; training.validation.cross_validation.stratified=true;
        training.validation.cross_validation.shuffle=false""",
    f"{TABLE}; data={{train: pairs.jsonl, input_column: q, output_column: a}}": "model.architecture.type=transformer",
    NEW: """model.architecture.hidden_size=32; model.architecture.intermediate_size=9; model.architecture.num_hidden_layers=2;
        model.architecture.num_attention_heads=2; model.architecture.num_key_value_heads=1; model.architecture.vocab_size=280;
        model.architecture.max_position_embeddings=64; model.architecture.tie_word_embeddings=false;
        model.architecture.rms_norm_eps=0.1; model.architecture.rope_theta=5""",
}
# These have one value that runs here, depend on the clock, or belong to a feature with tests of its own.
ELSEWHERE = r"monitoring\.(cost\..*|budgets)|entrenar|model\.device|training\.(duration|deterministic|benchmark|distributed\..*)"


def settings_in(text):
    return [setting.strip() for setting in text.split(";") if setting]


@pytest.fixture
def files(job, tiny, monkeypatch):
    monkeypatch.setattr("entrenar.run.saving.write_report", lambda run: None)
    pairs = [
        {"text": "red cat", "q": row["messages"][0]["content"], "a": "ab"[i % 2]}
        for i, row in enumerate(chats(9))
    ]
    shutil.copy(write_rows("pairs.jsonl", pairs), "pairs.txt")
    write_rows("judged.jsonl", [row | {"completion": row["chosen"]} for row in support.pairs(8)])
    write_rows("search.jsonl", SEARCH)
    write_rows(
        "scored.jsonl",
        [{"a": row["anchor"], "b": row["positive"], "score": i % 3 / 2} for i, row in enumerate(SEARCH)],
    )
    flags = (f"{i % 2},{i % 3 % 2},{i % 5 % 2},{['a b', 'a', 'a', 'b'][i % 4]}\n" for i in range(20))
    Path("flags.csv").write_text("x,y,z,kind\n" + "".join(flags))
    Path("rewards.py").write_text(
        "def length(completions):\n    return [len(str(each)) for each in completions]"
    )
    Path("book.txt").write_text("the red cat sleeps here today\n" * 40)
    lines = ["x,colour,kind", *(f"{i * 7 % 31 / 4},{'rgb'[i % 3]},{int(i % 5 == 0)}" for i in range(40))]
    for name, kept in ("table.csv", lines), ("fewer.csv", lines[:30]):
        Path(name).write_text("\n".join(kept))
    spelt = (f"1.{i**2:03},café,{'aAb'[i % 3]}\n" for i in range(20))
    Path("spelt.csv").write_text("x,note,kind\n7,tea,b\n" + "".join(spelt), "utf-8")
    tiny_tokenizer("hello" + CHATML).save(Path("tokenizer"))
    Path("greeting.jinja").write_text("{{ greeting }}" + CHATML)
    en.lora.save(disturb(en.lora.apply(en.load_model(tiny), rank=3)), "adapter")
    en.export.save_model(en.load_model(tiny, "adapter"), "other")
    shutil.copytree(tiny, "third")
    en.export.save_model(support.tiny_model(hidden_size=32), "wide")
    monkeypatch.setattr(en.kernels, "cache_folder", lambda: job.parent / "cache/kernels")


def what_it_does(job, settings):
    """All that a run leaves behind but its timings, its copy of the manifest and its notes on its inputs."""
    halts = "monitoring.alerts.0.action=halt" in settings
    with pytest.raises(en.RunError, match="exploding") if halts else nullcontext():
        folder = en.train(job, settings, force=True).path
    folder = Path("run").resolve() if halts else folder
    run = en.Run(folder)
    return (
        json.dumps([record | {"seconds": 0} for record in run.records]),
        [
            run.summary.get(key)
            for key in ("name", "version", "description", "status", "final", "cross_validation")
        ],
        sorted(map(str, [*folder.iterdir(), *folder.glob("checkpoints/*")])),
        [file.read_bytes() for file in [*folder.glob("*/*model.safetensors"), *folder.glob("*.gguf")]],
    )


@pytest.mark.parametrize("common", CASES, ids=lambda common: common[-50:] or "plain")
@pytest.mark.usefixtures("files")
def test_each_key_changes_the_run(common, job):
    without = what_it_does(job, settings_in(common))
    assert what_it_does(job, settings_in(common)) == without
    ignored = [
        s for s in settings_in(CASES[common]) if what_it_does(job, [*settings_in(common), s]) == without
    ]
    assert not ignored


def keys_of(section, prefix=""):
    for name, field in section.model_fields.items():
        inner = section_in(field.annotation)
        yield from keys_of(inner, f"{prefix}{name}.") if inner else [prefix + name]


def test_every_key_has_a_case():
    tried = {re.sub(r"\.\d|=.*", "", setting) for text in CASES.values() for setting in settings_in(text)}
    assert [key for key in keys_of(Manifest) if key not in tried and not re.fullmatch(ELSEWHERE, key)] == []
