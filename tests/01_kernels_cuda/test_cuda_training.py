"""Models, optimizers, manifests and commands on a GPU, each against the same thing on the CPU."""

import copy
import json
import sys
from pathlib import Path

import numpy as np
import pytest

import entrenar as en
import gpus
import stand_in
from encoders import SEARCH, TAGGED, save_encoder
from entrenar import InputError, Tensor, kernels, nn, optim
from entrenar.data import ArrayDataset, Loader, TokenDataset
from entrenar.kernels import devices, opening
from entrenar.kernels.cuda import arrays, compiler, flash, products, rowwise
from entrenar.models.loading import ARCHITECTURES
from entrenar.run.job import open_job
from entrenar.run.resolving import resolve
from entrenar.training import Trainer
from families import DECODERS
from operations import CASES, draw_inputs
from support import WORDS, assert_close, disturb, python, tiny_model, tiny_tokenizer, write_rows


def lora_trainer(model, device, lengths=(9, 4, 6), budget=512, **options):
    en.manual_seed(0)
    model = disturb(en.lora.apply(copy.deepcopy(model), rank=2, dropout=0.1)).to(device)
    rows = [{"input_ids": (np.arange(n) * n % model.vocab_size).tolist()} for n in lengths]
    loader = Loader(TokenDataset(rows, None), len(rows), token_budget=budget)
    trained = [p for p in model.parameters() if p.requires_grad]
    return Trainer(model, optim.AdamW(trained, lr=0.01, eps=1e-3), loader, clip_norm=0.1, **options)


def test_a_lora_step_in_the_simulator_is_the_cpus(request, monkeypatch):
    sizes = {
        "vocab_size": 11,
        "hidden_size": 6,
        "intermediate_size": 5,
        "num_hidden_layers": 1,
        "head_dim": 2,
    }
    model = tiny_model(**sizes, num_attention_heads=2, num_key_value_heads=1)
    for parameter in model.parameters():
        parameter.requires_grad, parameter.storage = False, kernels.encode(parameter.data, "bfloat16")
    monkeypatch.setattr(gpus.in_simulator, "__defaults__", ((1, 2),))
    with gpus.opened(request.config.getoption("gpu"), gpus.in_simulator):
        ours, theirs = (lora_trainer(model, device, (4, 3)) for device in ("cuda", "cpu"))
        (record,), (expected,) = ours.fit(), theirs.fit()
        assert (record["loss"], record["grad_norm"]) == pytest.approx(
            (expected["loss"], expected["grad_norm"]), 1e-5
        )
        for a, b in zip(ours.optimizer.parameters(), theirs.optimizer.parameters(), strict=True):
            assert a.device == "cuda:0"
            assert_close(a, b, 1e-4)


@pytest.mark.parametrize(
    "kind", ["float32", "bfloat16", "float16", "auto", "qlora", "taught", "lamb", "full"]
)
def test_a_step_copies_only_its_logged_numbers_to_the_host(kind, tiny):
    with gpus.opened(real=False):
        model = en.quant.quantize_model(en.load_model(tiny)) if kind == "qlora" else en.load_model(tiny)
        trainer = lora_trainer(
            model,
            "cuda",
            budget=10,
            mixed_precision=kind if kind in ("auto", "bfloat16", "float16") else "float32",
        )
        if kind == "taught":
            trainer.objective = en.distill.Distiller(trainer.model, tiny_model(1).to("cuda"))
        if kind in ("lamb", "full"):
            trainer.optimizer = (optim.LAMB if kind == "lamb" else optim.SGD)(
                trainer.model.requires_grad_().parameters()
            )
        trainer.fit(max_steps=1)
        stand_in.log.copies.clear(), stand_in.log.uploads.clear()
        trainer.fit(max_steps=2)
    assert stand_in.log.copies == ([8, 8] if kind == "lamb" else [16])  # the loss and the gradient's length
    assert max(stand_in.log.uploads) <= 48 * (
        1 + len(trainer.optimizer.parameters())
    )  # a table, and no weight


def test_a_layer_is_71_launches_and_nothing_follows_the_one_wait():
    counts = []
    for layers in 2, 3:
        with gpus.opened(real=False) as patch:
            trainer = lora_trainer(tiny_model(num_hidden_layers=layers), "cuda", mixed_precision="auto")
            for frozen in (p for p in trainer.model.parameters() if p.ndim == 2 and not p.requires_grad):
                frozen.storage = kernels.encode(frozen.data, "bfloat16")
            for layer in en.lora.adapt.lora_layers(trainer.model).values():
                layer.dropout = 0
            trainer.fit(max_steps=1)
            launches, get, at_copies = stand_in.log.launches, stand_in.ndarray.get, []
            patch.setattr(
                stand_in.ndarray,
                "get",
                lambda x, get=get, at=at_copies: at.append(stand_in.log.launches.total()) or get(x),
            )
            launches.clear()
            trainer.fit(max_steps=2)
        assert at_copies == [launches.total()] and launches["updates._adam"] == 1
        counts.append(launches.total())
    assert counts[1] - counts[0] == 71


@pytest.mark.parametrize("fault", ["loss", "gradient"])
@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop"])
def test_a_step_that_is_not_finite_is_skipped_as_on_the_cpu(name, fault, gpu):
    class Spoilt(en.training.Objective):
        def compute_loss(self, model, batch):
            total = model(batch.inputs).sum()
            if self.step in (0, 2):
                total = (
                    total + np.inf
                    if fault == "loss"
                    else en.autograd.record(total.data, [total], lambda g: (g * np.inf,))
                )
            return total, 1

    trainers = []
    for device in "cuda", "cpu":
        en.manual_seed(0)
        model, options = (
            nn.Linear(3, 2).to(device),
            {"momentum": 0.9, "dampening": 0.5} if name == "SGD" else {},
        )
        optimizer, loader = (
            getattr(optim, name)(model.parameters(), lr=0.1, **options),
            Loader(ArrayDataset(np.eye(3), np.eye(3)), 3),
        )
        trainers.append(trainer := Trainer(model, optimizer, loader, objective=Spoilt(), clip_norm=0.5))
        assert ["skipped" in record for record in trainer.fit(max_steps=5)] == [
            True,
            False,
            True,
            False,
            False,
        ]
        assert optimizer.state[model.weight]["step"] == 3
    assert_close(*(trainer.model.weight for trainer in trainers))


def test_a_subclass_sees_its_parents_update_at_once(gpu):
    class Clamped(optim.SGD):
        def update(self, weight, *rest):
            super().update(weight, *rest)
            weight[...] = weight.clip(0, None)

    (x := Tensor([1.0, 5.0]).to("cuda").requires_grad_()).sum().backward()
    Clamped([x], lr=2).step()
    assert x.tolist() == [0, 3]


@pytest.mark.parametrize(
    "format, code", [("float32", "0 77"), ("float16", "2 68"), ("bfloat16", "14 68"), ("auto", "14 68")]
)
def test_products_go_to_the_tensor_cores_in_each_format(format, code, tiny):
    with gpus.opened(real=False) as patch:
        patch.setattr(arrays, "use_tf32", True)
        stand_in.log.launches.clear()
        ours, theirs = (
            lora_trainer(en.load_model(tiny), d, mixed_precision=format).fit()[0] for d in ("cuda", "cpu")
        )
    assert {name for name in stand_in.log.launches if "cuBLAS" in name} == {f"cuBLAS {code}"}
    assert ours["loss"] == pytest.approx(theirs["loss"], 5e-3) and ours["loss"] != theirs["loss"]


def assert_same_runs(job, *settings, share=2e-4):
    runs = [en.train(job, [*settings, f"model.device={d}", f"output.dir={d}"]) for d in ("cuda", "cpu")]
    assert [run.summary["device"] for run in runs] == ["cuda:0", "cpu"]
    for name in "loss", "grad_norm":
        assert_close(*(run.history[name].to_numpy() for run in runs), share)
    assert runs[0].summary["final"] == pytest.approx(runs[1].summary["final"], 5 * share)
    return runs


MANIFESTS = {
    "full": ["lora=null", "optimizer={name: sgd, momentum: 0.9}", "training.gradient.clip_value=0.01"],
    "dora": ["lora={use_dora: true, dropout: 0.1, target_modules: [q_proj, embed_tokens, lm_head]}"],
    "nf4": [
        "lora.quantize_base=true",
        "optimizer={name: lamb, lr: 0.01}",
        "training.validation.metrics=[accuracy]",
    ],
    "layers": ["distillation={teacher: teacher, layers: {loss: mse}}"],
    "prefix": ["data.train=alike.jsonl"],
    "top_k": ["distillation={teacher: teacher, top_k: 5}"],
    "calibrated": ["quantize={bits: 8, calibration: {samples: 2}}", "output.gguf=q8_0"],
}


@pytest.mark.parametrize("name", MANIFESTS)
def test_a_manifest_gives_the_cpus_run(name, job, gpu, tmp_path):
    gpu.setattr(kernels, "cache_folder", lambda: tmp_path / "cache/kernels")
    en.export.save_model(tiny_model(1, hidden_size=44), "teacher")
    write_rows("alike.jsonl", [{"input_ids": [*range(20), *range(30 * n, 32 * n)]} for n in range(1, 5)])
    assert_same_runs(job, *MANIFESTS[name])


# It takes the path of `auto`, with three more bits, so that a tighter check is possible.
MIXED = "training.mixed_precision={dtype: float16, loss_scale: 8}"
ARITHMETIC = pytest.mark.parametrize(
    "more, share", [([], 2e-4), ([MIXED], 1.5e-2)], ids=["float32", "float16"]
)


@pytest.mark.parametrize("name", ["full", "dora", "layers", "prefix", "top_k"])
def test_and_nearly_so_in_sixteen_bits(name, job, gpu):
    en.export.save_model(tiny_model(1, hidden_size=44), "teacher")
    write_rows("alike.jsonl", [{"input_ids": [*range(20), *range(30 * n, 32 * n)]} for n in range(1, 5)])
    assert_same_runs(job, *MANIFESTS[name], "optimizer={name: sgd, lr: 0.003}", MIXED, share=1.5e-2)


@ARITHMETIC
@pytest.mark.parametrize("method", ["dpo", "kto", "orpo", "simpo", "grpo"])
def test_preferences_and_rewards(method, more, share, job, gpu):
    write_rows(
        "pairs.jsonl",
        [{"prompt": a, "chosen": b, "rejected": c} for a, b, c in zip(WORDS, WORDS[1:], WORDS[2:])],
    )
    Path("reward.py").write_text(
        "def long(completions, **_):\n    return [len(str(each)) for each in completions]\n"
    )
    section = f"preference.method={method}"
    if method == "grpo":
        section = "grpo={rewards: ['reward.py:long'], num_generations: 2, max_tokens: 3, beta: 0.1}"
    settings = [
        section,
        "data.train=pairs.jsonl",
        "data.val=pairs.jsonl",
        "optimizer={name: sgd, lr: 0.0001}",
        *more,
    ]
    runs = [en.train(job, [*settings, f"model.device={d}", f"output.dir={d}"]) for d in ("cuda", "cpu")]
    assert runs[0].summary["device"] == "cuda:0" and runs[0].history.grad_norm.min() > 0
    assert list(runs[0].history) == list(runs[1].history)
    assert_close(*(run.history[["loss", "grad_norm"]].to_numpy() for run in runs), share)


ENCODER_TASKS = {
    "embedding": ("search", []),
    "embedding cached": ("search", ["data.loader.token_budget=11", "lora={rank: 2}"]),
    "embedding scored": ("scored", []),
    "reranking": ("search", []),
    "multi_label": ("tagged", []),
    "classification": ("scored", ["data.output_column=kind", "training.class_weights=balanced"]),
}


@ARITHMETIC
@pytest.mark.parametrize("kind", ["bert", "modernbert"])
@pytest.mark.parametrize("task", ENCODER_TASKS)
def test_encoder_tasks(task, kind, more, share, job, gpu):
    save_encoder(kind, "base")
    scored = [
        {"sentence1": a, "sentence2": b, "score": i % 4 / 3, "kind": "aab"[i % 3]}
        for i, (a, b) in enumerate(zip(WORDS, WORDS[2:]))
    ]
    rows, own = ENCODER_TASKS[task]
    write_rows("rows.jsonl", {"search": SEARCH, "tagged": TAGGED, "scored": scored}[rows])
    model, data = (
        f"model={{source: base, task: {task.split()[0]}}}",
        "data={train: rows.jsonl, val: rows.jsonl, loader: {batch_size: 8}}",
    )
    settings = [model, data, "lora=null", "optimizer={name: sgd, lr: 0.001}", *own, *more]
    runs = [en.train(job, [*settings, f"model.device={d}", f"output.dir={d}"]) for d in ("cuda", "cpu")]
    assert runs[0].summary["device"] == "cuda:0"
    assert_close(*(run.history[["loss", "grad_norm"]].to_numpy() for run in runs), share)
    ours, theirs = en.load_model("cuda").to("cuda"), en.load_model("cuda")
    use = (
        (lambda m: m.encode(WORDS))
        if "embedding" in task
        else (lambda m: m.predict("rows.jsonl"))
        if task == "reranking"
        else (lambda m: m.predict_proba("rows.jsonl"))
    )
    assert_close(np.array(use(ours)), np.array(use(theirs)), 1e-4)


def test_mpnet_is_refused_by_name_before_any_work(job, gpu):
    save_encoder("mpnet", "base")
    with pytest.raises(InputError, match="MPNet's relative position bias"):
        en.train(job, ["model={source: base, task: embedding, device: cuda}"])
    assert not Path("run").exists()


def test_many_prompts_get_the_cpus_answers(tiny, gpu):
    prompts = [" ".join(WORDS[: 1 + i % 5] * 4) for i in range(9)]
    ours, theirs = (en.load_model(tiny).to(d).generate(prompts, 5, batch_size=4) for d in ("cuda", "cpu"))
    assert ours == theirs and len(set(ours)) > 1


@ARITHMETIC
@pytest.mark.parametrize("kind", [kind for kind in DECODERS if not kind.startswith(("qwen3_5", "lfm2"))])
def test_other_families(kind, more, share, job, gpu):
    en.manual_seed(0)
    model = ARCHITECTURES[kind](DECODERS[kind])
    model.tokenizer = tiny_tokenizer()
    en.export.save_model(model, "base")
    assert_same_runs(
        job,
        "model.source=base",
        "lora=null",
        "optimizer={name: sgd}",
        "training.max_steps=2",
        *more,
        share=share,
    )


@pytest.mark.parametrize(
    "model", ["{source: base}", "{architecture: {type: sequential}}"], ids=["text", "table"]
)
@pytest.mark.parametrize("target", ["kind", "size"])
def test_classifiers_and_regressors_train_and_predict(model, target, job, gpu, cli):
    save_encoder("bert", "base")
    write_rows(
        "rows.jsonl",
        [{"text": " ".join(WORDS[i % 7 : 9]), "kind": "ab"[i % 2], "size": i / 3} for i in range(20)],
    )
    data = f"data={{source: rows.jsonl, output_column: {target}, split: {{val: 0.3}}}}"
    assert_same_runs(job, f"model={model}", data, "lora=null", "optimizer={name: sgd, lr: 0.01}")
    for device in "cuda", "cpu":
        cli("predict", "cuda", "--data", "rows.jsonl", "-o", f"{device}.json", "--device", device)
    ours, theirs = (
        [row["prediction"] for row in json.loads(Path(f"{d}.json").read_text())] for d in ("cuda", "cpu")
    )
    assert ours == (theirs if target == "kind" else pytest.approx(theirs, 1e-4))


def test_a_run_resumes_to_the_same_bits_and_then_on_the_cpu(job, gpu):
    settings = ["training={max_steps: 2, checkpoint: {save_every: 1}}", "lora.dropout=0.1"]
    whole = en.train(job, [*settings, "training.max_steps=5", "output.dir=whole"])
    en.train(job, settings)
    run = en.train(job, [*settings, "training.max_steps=4"], resume=True)
    assert run.summary["device"] == "cuda:0" and run.history.loss.equals(whole.history.loss[:4])
    run = en.train(job, [*settings, "training.max_steps=5", "model.device=cpu"], resume=True)
    assert_close(run.history.loss.to_numpy(), whole.history.loss.to_numpy())


def test_eval_and_generate_on_a_gguf_with_an_adapter(job, gpu, cli):
    en.train(job, ["output.gguf=q8_0"])
    for model in "run", "run/model.gguf":
        scores, answers = (
            [cli(*command, "--device", device).out for device in ("cuda", "cpu")]
            for command in (
                ["eval", model, "--data", "val.jsonl", "--json"],
                ["generate", model, "cat", "--max-tokens", 6],
            )
        )
        assert (
            json.loads(scores[0]) == pytest.approx(json.loads(scores[1]), 1e-4) and answers[0] == answers[1]
        )


def test_a_model_on_the_gpu_is_adapted_saved_merged_and_moved_back(tiny, gpu, tmp_path):
    ids, model = (
        [[5, 6, 7]],
        en.lora.apply(en.quant.quantize_model(en.load_model(tiny).to("cuda")), use_dora=True),
    )
    assert {parameter.device for parameter in model.parameters()} == {"cuda:0"}
    model.load_state_dict(
        {name: x + 0.02 for name, x in model.state_dict().items() if "lora" in name}, strict=False
    )
    logits = model(ids).numpy()
    en.lora.save(model, tmp_path / "adapter")
    en.export.export_model(model, tmp_path / "merged", "f32")
    for other in (
        en.load_model(tmp_path / "adapter"),
        en.load_model(tmp_path / "merged"),
        copy.deepcopy(model).to("cpu"),
    ):
        assert_close(other(ids), logits)
    assert_close(
        en.lora.load(en.quant.quantize_model(en.load_model(tiny)).to("cuda"), tmp_path / "adapter")(ids),
        logits,
    )
    assert_close(en.lora.merge(model)(ids), logits)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "LAMB", "RMSprop", "Adagrad"])
def test_a_module_of_ones_own_with_each_optimizer(name, dtype, gpu):
    def trained(device):
        en.manual_seed(0)
        model, x = (
            nn.Sequential(nn.LayerNorm(3), nn.Linear(3, 4), nn.GELU(), nn.Dropout(0.2), nn.Linear(4, 1)),
            np.eye(7, 3) - 0.5,
        )
        for parameter in model.to(device).parameters():
            parameter.data = parameter.numpy().astype(dtype)
        optimizer = getattr(optim, name)(model.parameters(), lr=0.01)
        Trainer(model, optimizer, Loader(ArrayDataset(x, x[:, :1]), 4), loss=nn.MSELoss()).fit(2)
        return np.concatenate([parameter.numpy().ravel() for parameter in model.parameters()])

    assert_close(trained("cuda"), trained("cpu"))


@pytest.mark.parametrize(
    "name", ["matmul batched", "repeated index", "embedding", "gelu", "cross_entropy options"]
)
def test_gradcheck_on_the_gpu(name, gpu):
    shapes, function = CASES[name]
    inputs = [Tensor(x).to("cuda").requires_grad_() for x in draw_inputs(shapes, 1)]
    assert en.gradcheck(lambda *x: function(en, nn.functional, *x), inputs)


def test_data_follows_to_the_gpu_and_what_trains_does_not(gpu):
    there, here = Tensor([1.0, 2.0]).to("cuda"), Tensor([3.0, 4.0])
    assert (
        repr(here * there + [1, 1] - np.ones(2)) == "Tensor([3., 8.], device='cuda:0')"
        and there.to("cuda:0") is there
    )
    with pytest.raises(TypeError, match=r"needs a gradient is on the cpu"):
        there * here.requires_grad_()
    with pytest.raises(InputError, match="cannot use cuda:1 too"):
        there.to("cuda:1")


def test_asking_for_a_gpu_where_there_is_none(job, tiny, cli, monkeypatch):
    monkeypatch.setattr(opening, "has_driver", lambda: False)
    for command in (
        ["train", job, "--set", "model.device=cuda"],
        ["generate", tiny, "cat", "--device", "cuda"],
    ):
        assert "Cannot use cuda: there is no NVIDIA GPU here" in cli(*command, status=2).err
    assert (
        not Path("run").exists()
        and "Choose from" in cli("generate", tiny, "cat", "--device", "tpu", status=2).err
    )
    code = "import sys, entrenar as en; print(en.Tensor(1.0).to('auto').device, 'cupy' in sys.modules)"
    assert python(code, CUDA_VISIBLE_DEVICES="").stdout == "cpu False\n"


@pytest.mark.parametrize(
    "setting",
    ["training.benchmark=true", "quantize.qat={enabled: true}", "training.distributed={world_size: 2}"],
)
def test_what_needs_the_cpu_is_refused_by_name_and_keeps_auto_there(setting, job, gpu):
    with pytest.raises(InputError, match=f"{setting.partition('=')[0]}: works only on the CPU"):
        en.train(job, [setting, "model.device=cuda"])
    assert open_job(resolve(job, [setting])).device == "cpu"


def test_auto_picks_a_gpu_that_passes_the_self_check_which_runs_a_steps_kernels(request, tiny):
    with gpus.offered(request.config.getoption("gpu")):
        assert kernels.choose_device("auto") == "cuda:0"
        checked = {name for name, kernel in compiler.KERNELS.items() if "_launch" in vars(kernel)}
        for dtype in "float32", "auto":
            lora_trainer(en.load_model(tiny), "auto", mixed_precision=dtype).fit()
        assert checked == {name for name, kernel in compiler.KERNELS.items() if "_launch" in vars(kernel)}


FAULTS = {
    "result 2 of the_rest": lambda patch: patch.setattr(rowwise, "norm", lambda x, *_: x),
    "result 1 of products in bfloat16": lambda patch: patch.setattr(stand_in.cuda.runtime, "CUDA_R_16BF", 2),
    "result 4 of sixteen_bits": lambda patch: patch.setattr(flash, "_forward", lambda *_: None),
    "with TypeError": lambda patch: patch.setattr(products, "upload", None),
    "capability is 7.5": lambda patch: patch.setattr(arrays, "capability", lambda: (7, 5)),
    "there are 0 GPUs": lambda patch: patch.setattr(stand_in.cuda.runtime, "getDeviceCount", lambda: 0),
    "pip install": lambda patch: patch.setitem(sys.modules, "entrenar.kernels.cuda", None),
}


@pytest.mark.parametrize("said", FAULTS)
def test_a_gpu_with_a_fault_is_refused_and_auto_says_why(said, capsys):
    with gpus.offered(real=False) as patch:
        FAULTS[said](patch)
        with pytest.raises(InputError, match=said):
            kernels.choose_device("cuda")
        assert (
            kernels.choose_device("auto") == "cpu"
            and said in capsys.readouterr().err
            and not devices.gpu.types
        )
