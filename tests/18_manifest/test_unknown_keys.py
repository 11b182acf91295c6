"""Keys from other tools, and our own in the wrong place, are answered with the key to use."""

import pytest

from entrenar import InputError
from entrenar.manifest import load_manifest
from entrenar.manifest.unknown_keys import NEEDLESS, OTHER_NAMES, all_keys

BROUGHT = {
    "learning_rate": "'optimizer.lr'",
    "warmup_steps": "'scheduler.warmup.steps'",
    "warmup_ratio": "'scheduler.warmup.ratio'",
    "num_train_epochs": "'training.epochs'",
    "per_device_train_batch_size": "'data.loader.batch_size'",
    "gradient_accumulation_steps": "'training.gradient.accumulation_steps'",
    "weight_decay": "'optimizer.weight_decay'",
    "lora_r": "'lora.rank'",
    "lora_alpha": "'lora.alpha'",
    "Output-Dir": "'output.dir'",
    "base_model": "'model.source'",
    "cutoff_len": "'data.max_length'",
    "early_stopping_patience": "'training.early_stopping.patience'",
    "optimizer.lr": "Indent each part",
    "sample_packing": "always packed",
    "resume_from_checkpoint": "--resume",
}


def report(**sections):
    with pytest.raises(InputError) as raised:
        load_manifest({"model": {"source": "org/name"}, "data": {"train": "rows.jsonl"}} | sections)
    return str(raised.value)


@pytest.mark.parametrize("section", [None, "training", "lora", "scheduler"])
def test_a_key_from_another_tool_is_answered_in_any_section(section):
    given = dict.fromkeys(BROUGHT, 1)
    lines = report(**({section: given} if section else given)).splitlines()
    for (name, answer), line in zip(BROUGHT.items(), lines, strict=True):
        assert f"{name}: is not a key" in line and answer in line


@pytest.mark.parametrize(
    "sections, answer",
    [
        ({"model": {"path": "x"}}, "model.path: is not a key here. Did you mean 'model.source'?"),
        ({"data": {"path": "x"}}, "data.path: is not a key here. Did you mean 'data.train'?"),
        ({"training": {"patience": 1}}, "training.patience: is not a key here. Did you mean 'training.early_stopping.patience'?"),
        ({"training": {"lr": 1}}, "training.lr: is not a key here. Did you mean 'optimizer.lr'"),
        ({"training": {"seed": 1}}, "training.seed: is not a key here. Did you mean 'seed'"),
        ({"optimizer": "adamw"}, "optimizer: 'adamw' should hold keys, indented under it. Did you mean 'optimizer.name'?"),
        ({"peft_config": {"r": 8, "bias": "none"}}, "peft_config: is not a key here. Did you mean 'lora'? Of its keys, r is 'lora.rank'."),
    ],
)  # fmt: skip
def test_the_answer_depends_on_the_section(sections, answer):
    [line] = report(**sections).splitlines()
    assert line.startswith(answer)


def test_the_tables_offer_only_keys_that_exist_and_hide_none():
    ours = {".".join(key) for key in all_keys()}
    theirs = " ".join([*OTHER_NAMES.values(), *NEEDLESS.values()]).split()
    assert OTHER_NAMES.keys() <= ours and len(set(theirs)) == len(theirs)
    assert not set(theirs) & (ours | {key[-1] for key in all_keys()})
