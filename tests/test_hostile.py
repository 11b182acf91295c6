"""Files that were made to do harm, and a quick run of the fuzzer. `make fuzz` is the long run."""

import json
import shutil
import sys

import jinja2.sandbox
import pandas
import pytest
import tokenizers

import entrenar as en
from entrenar.data.chat import ChatTemplate
from entrenar.data.vocabulary import from_gguf, to_gguf
from entrenar.export.modelfile import modelfile
from support import python, tiny_tokenizer

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork, signals and resource limits")
MESSAGES = [{"role": "user", "content": " a\r\nb "}, {"role": "assistant", "content": "<think>c</think>d"}]


@posix
def test_no_damaged_file_crashes_or_hangs_a_command():
    done = python("import fuzzing, sys; sys.stdout = sys.stderr; fuzzing.main()", "--count", 25)
    assert done.stderr.count("25 cases, 0 faults") >= 10


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__[1].__subclasses__() }}",
        "{{ cycler.__init__.__globals__.os.mkdir('made') }}",
        "{{ raise_exception.__globals__['os'].mkdir('made') }}",
        "{{ (raise_exception | attr('__globals__')).os.mkdir('made') }}",
        "{{ strftime_now.__self__.__class__.__base__ }}",
        "{{ '{0.__globals__[os]}'.format(raise_exception) }}",
        "{{ ('{0.__globals__[os]}' | attr('format'))(raise_exception) }}",
        "{{ self._TemplateReference__context.environment }}",
        "{{ ([1] | map('string')).gi_frame.f_globals }}",
        "{% include 'secret' %}",
        "{% import 'secret' as s %}",
        "{{ messages.clear() }}",
    ],
)
def test_a_template_cannot_reach_python_or_files(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret").write_text("secret")
    with pytest.raises(en.InputError, match="chat template"):
        ChatTemplate(source, {}, []).render(MESSAGES)
    assert not (tmp_path / "made").exists() and len(MESSAGES) == 2


def grown(start, step):
    return f"{{% set n = namespace(x={start}) %}}{{% for _ in range(99) %}}{{% set n.x = {step} %}}{{% endfor %}}{{{{ n.x }}}}"


LOOPS = "{% for a in range(99999) %}{% for b in many %}BODY{% endfor %}{% endfor %}"
ENDLESS = [
    "{% set many = range(99999) %}" + LOOPS.replace("BODY", ""),
    "{% set many = [1] * 99999 %}{% set t = 'a' * 10**6 %}{% set all %}" + LOOPS.replace("BODY", "{{ t }}") + "{% endset %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% for x in [60] recursive %}{% if x %}{{ loop([x - 1, x - 1]) }}{% endif %}{% endfor %}",
    *[grown("'a'", step) for step in ("n.x ~ n.x", "n.x + n.x", "[n.x, n.x]", "(n.x, n.x)", "dict(a=n.x, b=n.x)")],
    *[grown("'aa'", step) for step in ("n.x | replace('a', n.x)", "n.x.join(n.x)", "'%s%s' % (n.x, n.x)")],
    grown(3, "n.x * n.x"),
    *[
        f"{{{{ {expression} }}}}"
        for expression in [
            "9 ** (9 ** 9)", "'a' * 10**10", "10**10 * [1]", "'a'.ljust(10**10)", "'a' | center(10**10)", "'%9999999999s' % 1",
            "'%*s' % (10**10, 1)", "'{:9999999999}'.format(1)", "'{:{w}}'.format(1, w=10**10)", "[1] | batch(10**10, 0) | list",
            "[1] | slice(10**10) | list", "[1] | tojson(indent=10**10)", "['a'] | map('center', 10**10) | list",
            "range(99999) | reverse | join('a' * 10**6)", "1 | round(-10**10)", "lipsum(10**9)", "(1).to_bytes(10**10, 'big')",
        ]
    ],
    "{% if 1 %}" * 300 + "{% endif %}" * 300,
    "{% for a in b %}" * 30 + "{% endfor %}" * 30,
]  # fmt: skip
CAPPED = """
import resource, signal, sys, psutil
from entrenar import InputError
from entrenar.base import sandbox
from entrenar.data.chat import ChatTemplate
sandbox.SECONDS = 0.1
resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + 10**9] * 2)
for source in sys.argv[1:]:
    print(source[:200], file=sys.stderr, flush=True)
    signal.setitimer(signal.ITIMER_PROF, 5)
    try:
        ChatTemplate(source, {}, []).render([])
        sys.exit("It was rendered.")
    except InputError as error:
        assert not isinstance(error.__context__, MemoryError)
        print("refused")
"""


@posix
def test_a_template_cannot_hang_or_fill_the_memory():
    assert python(CAPPED, *ENDLESS).stdout.split() == ["refused"] * len(ENDLESS)


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages if m.role %}{{ loop.index ~ '/' ~ loop.length ~ (loop.previtem or {}).role }}{% else %}-{% endfor %}",
        "{% set n = namespace(t='') %}{% for m in messages[::-1] %}{% set n.t = n.t + m.content | trim %}{% endfor %}{{ n.t }}",
        "{% macro f(at) %}{{ at.last }}{% endmacro %}{% for k, v in messages[0].items() %}{{ k, v }}{{ f(loop) }}{% endfor %}",
        "{{ messages | selectattr('role', 'eq', 'user') | map(attribute='content') | join(', ') | replace('\r', '') | indent(2) }}",
        "{% set a, b = 2 ** 3 % 5, 'x' * 2 %}{{ '%s-%03d' % (b, a) }}{{ '{}:{:>4}'.format(a, {'k': [b]}.k[0]) }}{{ 1.5 | round }}",
        "{% set t | upper %}{{ messages[1].content.split('</think>')[-1] }}{% endset %}{{ t }}{{ nothing | default('!') }}",
        "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}{% for x in nothing %}{% endfor %}",
    ],
)
def test_the_allowance_changes_no_text(source):
    expected = jinja2.sandbox.ImmutableSandboxedEnvironment().from_string(source).render(messages=MESSAGES)
    assert ChatTemplate(source, {}, []).render(MESSAGES) == expected


def test_the_longest_row_fits_the_allowance():
    source = "{% for m in messages %}{% set t = '<' + m.role + '>' + m.content | trim + '.' %}{{ '{} 2024'.format(t) }}{% endfor %}"
    for turns in 1, 4000:
        messages = [{"role": "user", "content": "a" * (4_000_000 // turns)}] * turns
        assert len(ChatTemplate(source, {}, []).render(messages)) == 4_000_000 + 12 * turns


@pytest.mark.parametrize(
    "name",
    [
        "../out.safetensors",
        "{}/out.safetensors",
        "inner/../../out.safetensors",
        "..\\out.safetensors",
        "C:out.safetensors",
        "..",
        5,
    ],
)
@pytest.mark.parametrize(
    "command", ["inspect copy", "generate copy cat", "merge copy copy/../copy -o merged"]
)
def test_a_shard_index_cannot_reach_outside_its_folder(name, command, tiny, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(tiny, tmp_path / "copy")
    (folder / "inner").mkdir()
    (folder / "model.safetensors").rename("out.safetensors")
    index = {"weight_map": {"a": name.format(tmp_path) if isinstance(name, str) else name}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "not a shard in that folder" in cli(*command.split(), status=2).err


@posix
def test_an_adapters_pattern_cannot_hang(tiny, tmp_path):
    en.lora.save(en.lora.apply(en.load_model(tiny)), tmp_path / "adapter")
    (tmp_path / "adapter/adapter_config.json").write_text('{"target_modules": "((.*)*)*!"}')
    code = "import entrenar as en, pytest, sys; pytest.raises(en.InputError, en.load_model, *sys.argv[1:]).match('too long')"
    assert python(code, tiny, tmp_path / "adapter").stdout == ""


FENCED = """
import ctypes, mmap, sys
import numpy as np
from entrenar import kernels

def fenced(data, at_end):
    "A copy that touches a page which cannot be read."
    room = -(-data.size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for start in 0, mmap.PAGESIZE + room:
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(mmap.PAGESIZE), 0)
    inside = memory[mmap.PAGESIZE + (room - data.size) * at_end :][: data.size]
    inside[:] = data.ravel()
    return inside

rng = np.random.default_rng(0)
for format in sys.argv[1:]:
    for shape in [(3, 256), (7, 1024)] if format[0] == "q" else [(1, 1), (3, 31), (5, 33), (7, 801), (2, 96)]:
        print(format, shape, file=sys.stderr, flush=True)
        noise = rng.integers(256, size=kernels.stored.layout(format, shape), dtype=np.uint8)
        for at_end in False, True:
            weight = kernels.Stored.from_bytes(fenced(noise, at_end), format, shape)
            np.testing.assert_array_equal(weight.decoded(), kernels.Stored(noise, format, shape).decoded())
            for count in 1, 13:
                kernels.matmul(np.ones((count, shape[1])), weight, transposed=True)
                kernels.matmul(np.ones((count, shape[0])), weight)
print("done")
"""


@posix
def test_no_decoder_reads_beyond_its_bytes():
    formats = "float32 bfloat16 float16 q4_0 q4_1 q5_0 q5_1 q8_0 q4_k q5_k q6_k nf4 nf4_single"
    affine = "int2_g8 uint2_channel uint4_g48_scaled int4_g32 int8_tensor uint8_g8_scaled"
    assert python(FENCED, *formats.split(), *affine.split()).stdout == "done\n"


@pytest.mark.parametrize("token", [307, 2**31 - 1, 2**31, 2**64, -1])
def test_ids_beyond_the_vocabulary_are_refused(token, tiny, tmp_path, cli):
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"input_ids": [5, token, 6]}))
    assert "line 1" in cli("eval", tiny, "--data", rows, status=2).err
    with pytest.raises(IndexError, match="0 to 306"):
        en.load_model(tiny)([[5, token]])


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "name, changes, message",
    [
        ("config.json", {"max_position_embeddings": 2**63}, "smaller number"),
        ("config.json", {"rope_theta": float("inf")}, "smaller number"),
        ("tokenizer_config.json", {"eos_token": "\ud800"}, "surrogate"),
        ("tokenizer.json", {"model": {"type": "WordLevel", "vocab": {}, "unk_token": "?"}}, "cannot be read"),
        (
            "tokenizer.json",
            {"model": {"type": "WordLevel", "vocab": {"?": 999}, "unk_token": "?"}},
            "beyond the model's",
        ),
    ],
)
def test_what_the_fuzzer_found_in_models(name, changes, message, tiny, tmp_path, cli):
    edit(shutil.copytree(tiny, tmp_path / "copy") / name, **changes)
    assert message in cli("generate", tmp_path / "copy", "cat", status=2).err


def test_a_changed_state_is_passed_over_and_an_unknown_panel_is_not_used(job, cli):
    en.train(job, ["training.checkpoint.save_every=1"])
    edit(job.parent / "run/checkpoints/step-3/state.json", trainer={})
    edit(
        job.parent / "run/checkpoints/step-2/state.json",
        kernels={"width": 10**9, "depth": 10**9},
        checksum=None,
    )
    said = cli(
        "train", job, "--set", "training.checkpoint.save_every=1", "--set", "training.epochs=2", "--resume"
    ).err
    assert "Passing over run/checkpoints/step-3" in said and "Resuming from run/checkpoints/step-2" in said
    assert en.Run("run").summary["kernels"]["depth"] < 10**4
    edit(job.parent / "run/summary.json", final=5)
    assert "summary.json is damaged" in cli("inspect", "run", status=2).err


def test_a_path_that_is_too_long(cli):
    assert "is too long" in cli("monitor", "a" * 5000, status=2).err


def test_a_gguf_template_must_be_text():
    with pytest.raises(en.InputError, match="template is not text"):
        from_gguf({"tokenizer.chat_template": ["a"]}, "file")


@pytest.mark.parametrize("stop", [-1, 2**40])
def test_a_gguf_stop_token_must_be_in_the_vocabulary(stop):
    metadata = to_gguf(tiny_tokenizer(), 307) | {"tokenizer.ggml.eot_token_id": stop}
    with pytest.raises(en.InputError, match="a stop token"):
        from_gguf(metadata, "file")


def test_inspect_passes_over_classes_that_are_not_a_mapping(tiny, tmp_path, cli):
    edit(shutil.copytree(tiny, tmp_path / "copy") / "config.json", id2label=3)
    facts = json.loads(cli("inspect", tmp_path / "copy", "--json").out)
    assert facts["kind"] == "model" and "classes" not in facts


def test_a_modelfile_for_a_tokenizer_that_drops_letters():
    tokenizer = tiny_tokenizer()
    expected = modelfile(tokenizer, "m.gguf")
    tokenizer.backend.normalizer = tokenizers.normalizers.Replace("a", "")
    assert modelfile(tokenizer, "m.gguf") == expected


def test_an_alpha_too_large_for_gguf(tiny, tmp_path):
    with pytest.raises(en.InputError, match=r"cannot hold adapter\.lora\.alpha"):
        en.export.export_adapter(en.lora.apply(en.load_model(tiny), 2, 1e39), tmp_path / "a.gguf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "changes", [{"lora_alpha": 10**400}, {"alpha_pattern": {"q_proj": -(10**400)}}, {"long" * 2000: True}]
)
def test_what_the_fuzzer_found_in_adapters(changes, tiny, tmp_path, cli):
    en.lora.save(en.lora.apply(en.load_model(tiny), 2), tmp_path / "adapter")
    edit(tmp_path / "adapter/adapter_config.json", **changes)
    said = cli("generate", tmp_path / "adapter", "cat", status=2).err
    assert "is not supported" in said and len(said) < 600


def test_the_least_share_of_an_epoch_is_one_step(job, cli):
    assert "Steps: 1," in cli("train", job, "--dry-run", "--set", "training.epochs=1e-300").out


def test_a_key_that_is_repeated_often_is_one_fault(job, cli):
    job.write_text("model: {source: m}\ndata: {train: a.jsonl}\n" + "seed: 1\n" * 3000)
    [line] = cli("validate", job, status=2).err.splitlines()
    assert "line 4: seed: is given twice, first on line 3" in line


def test_a_temperature_whose_square_overflows(job, cli):
    setting = "distillation={teacher: t, temperature: 1e300}"
    assert "distillation.temperature" in cli("validate", job, "--set", setting, status=2).err


def test_parquet_text_that_is_not_utf8(tmp_path, cli):
    pandas.DataFrame({"text": ["whole"]}).to_parquet(path := tmp_path / "rows.parquet", compression=None)
    path.write_bytes(path.read_bytes().replace(b"whole", b"\x93hole"))
    assert "cannot be read as Parquet" in cli("inspect", path, status=2).err


def test_a_key_with_half_a_surrogate_pair(job, cli):
    edit(job, **{"\ud800": 1})
    assert "plain name" in cli("validate", job, status=2).err


def test_a_step_whose_time_is_not_a_number(job, cli):
    log = en.train(job).path / "metrics.jsonl"
    first, *rest = log.read_text().splitlines()
    log.write_text("\n".join([first, json.dumps(json.loads(first) | {"seconds": "x"}), *rest, ""]))
    (job.parent / "budgets.toml").write_text("semantic_equivalence = {baseline_dir = 'golden'}")
    done = cli("check", "run", "--budgets", "budgets.toml", "--record-golden", status=2)
    assert "line 2 is damaged" in done.err
