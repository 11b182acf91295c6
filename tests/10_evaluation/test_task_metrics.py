"""Each metric on answers as models really write them, and each shape of row as a question."""

import json

import numpy as np
import pytest

import entrenar as en
from entrenar.data.fields import FieldNames
from entrenar.data.questions import among, question_of
from entrenar.data.reading import Row
from entrenar.evaluation import intervals
from entrenar.evaluation.matching import MATCHERS, without_reasoning
from support import CHATML, chat, chats, tiny_model, tiny_tokenizer, write_rows

CALL = '<tool_call>\n{"name": "dim", "arguments": {"level": 5, "room": "hall"}}\n</tool_call>'
OTHER = '{"name": "lock", "arguments": {}}'


@pytest.mark.parametrize(
    ("metric", "answer", "reference", "score"),
    [
        ("exact_match", " Paris\n", "Paris", 1),
        ("exact_match", "paris", "Paris", 0),
        ("exact_match", "<think>London?</think>\n\nParis", "Paris", 1),
        ("exact_match", "<think>Paris", "Paris", 0),
        ("number", "16 - 7 = 9, and 9 * 2 = $18.", "9 * 2 = <<9*2=18>>18\n#### 18", 1),
        ("number", "#### 18\nThen 3 more", "18", 1),
        ("number", "so \\boxed{1,000} in 2 days", "1000.0", 1),
        ("number", "\\boxed{\\frac{1}{2}}", ".5", 1),
        ("number", "It fell to -3 degrees", "3", 0),
        ("number", "a loss of -$3", "\u22123", 1),
        ("number", "1/4", "3/4", 0),
        ("number", "1,2,3", "3", 1),
        ("number", "2e3", "2,000", 1),
        ("number", "9" * 9000, "1/0", 0),
        ("json", '{"b": [1, 2], "a": null}', '{"a": null, "b": [1, 2]}', 1),
        ("json", '{"b": [2, 1]}', '{"b": [1, 2]}', 0),
        ("json", '{"a": 1', '{"a": 1}', 0),
        ("json", "nothing", "null", 0),
        ("json", "[" * 9000, "[]", 0),
        ("tool_call", f"[TOOL_CALLS] [{OTHER}, {CALL[12:-13]}]", CALL + OTHER, 1),
        ("tool_call", '{"name": "dim", "arguments": "{\\"room\\": \\"hall\\", \\"level\\": 5}"}', CALL, 1),
        ("tool_call", CALL * 2, CALL, 0),
        ("tool_call", CALL[:-20], CALL, 0),
        ("tool_call", "I cannot do that.", "Sorry, no.", 1),
        ("tool_call", CALL[:-20], "Sorry, no.", 0),
        ("tool_call", "<function=dim>\n<parameter=level>5", "<function=dim><parameter=level>5", 1),
        ("tool_call", "<function=dim><parameter=level>6", "<function=dim><parameter=level>5", 0),
        ("rouge_l", "Привет, мир", "привет", 2 / 3),
        ("rouge_l", "你好世界", "你好", 2 / 3),
        ("rouge_l", "", "words", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_metric(metric, answer, reference, score):
    assert MATCHERS[metric](*map(without_reasoning, (answer, reference))) == pytest.approx(score)


USER, REPLY = chat("red cat", "dog")["messages"]


@pytest.mark.parametrize("template", [CHATML, None])
@pytest.mark.parametrize(
    ("row", "names"),
    [
        ({"prompt": "red cat", "completion": "dog"}, ()),
        ({"Instruction": "red", "input": "cat", "output": "dog"}, ()),
        ({"ask": "red cat", "say": 12}, ("ask", "say")),
        ({"prompt": "red cat", "completion": "dog", "system": "blue", "history": [["here", "there"]]}, ()),
        ({"prompt": [USER], "completion": [REPLY]}, ()),
        ({"prompt": [USER], "completion": [USER, REPLY]}, ()),
        ({"messages": json.dumps([USER, REPLY, USER, REPLY])}, ()),
        (
            {"conversations": [{"from": "human", "value": "cat"}, {"from": "gpt", "value": "dog<|im_end|>"}]},
            (),
        ),
        ({"prompt": "<|im_start|>user\ncat<|im_end|>\n<|im_start|>assistant\n", "completion": "dog"}, ()),
    ],
)
def test_a_row_is_asked_as_it_is_trained(row, names, template):
    tokenizer, names = tiny_tokenizer(template), FieldNames(*names)
    try:
        ids, _ = en.data.TokenDataset([row], tokenizer, input_column=names[0], output_column=names[1])[0]
    except en.InputError:
        with pytest.raises(en.InputError, match="here: this model has no chat template"):
            question_of(Row(row, "here"), tokenizer, names)
        return
    question = question_of(Row(row, "here"), tokenizer, names)
    assert question.trainable and question.reference in ("dog", "12")
    assert tokenizer.decode(ids).rstrip() == f"{question.text}{question.reference}<|im_end|>"


def test_a_plain_prompts_last_space_is_left_to_the_answer():
    tokenizer = tiny_tokenizer(None)
    question = question_of(Row({"prompt": "red ", "completion": "green"}, "here"), tokenizer, FieldNames())
    assert question.ids(tokenizer) == tokenizer.encode("red") == tokenizer.encode("red green")[:1]


def test_a_call_is_the_text_that_the_template_writes():
    calls = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}{% endfor %}"
    turns = [USER, {"role": "assistant", "tool_calls": [{"name": "dim", "arguments": {"level": 5}}]}]
    for template, start in (
        (CHATML.replace("{{ m.content }}", "{{ m.content }}" + calls), "<call>"),
        (CHATML, ""),
    ):
        question = question_of(Row({"messages": turns}, ""), tiny_tokenizer(template), FieldNames())
        assert question.reference == start + '{"name": "dim", "arguments": {"level": 5}}'


def test_an_earlier_turn_of_a_chat_counts_as_trained_on():
    rows = [
        Row(row, "")
        for row in (chat("red cat", "x"), chat("dog", "x"), {"input_ids": [1, 2]}, {"input_ids": [3]})
    ]
    trained = [Row(chat("Red  cat", "dog", "dog", "bird"), ""), Row({"input_ids": [1, 2]}, "")]
    assert among(rows, FieldNames(), trained, FieldNames()) == rows[::2]


@pytest.mark.parametrize(("n", "share"), [(20, 0.9), (50, 0.3), (200, 0.95)])
def test_intervals_cover_the_truth_and_equal_models_seldom_differ(n, share):
    draws = (np.random.default_rng(0).random((1000, 2, n)) < share).astype(float)
    found = [intervals.mean_and_interval(a)[1] for a, _ in draws]
    assert 0.92 < np.mean([low <= share <= high for low, high in found]) < 0.985
    gains = [intervals.paired(a, b) for a, b in draws]
    assert np.mean([each["_p_value"] < 0.05 for each in gains]) < 0.05
    assert np.mean([each["_interval"][0] <= 0 <= each["_interval"][1] for each in gains]) > 0.93


@pytest.fixture(scope="module")
def answered():
    """A model, and rows of which it gets two in three right."""
    model, rows = tiny_model(), chats(9)
    for row, text in list(zip(rows, model.generate([row["messages"][:1] for row in rows], 4)))[:6]:
        row["messages"][1]["content"] = text
    return model, [row | {"level": n} for n, row in enumerate(rows)]


def test_evaluate_takes_rows_files_datasets_and_loaders(answered, tmp_path):
    import pandas

    model, rows = answered
    dataset = en.data.TokenDataset(write_rows(tmp_path / "rows.jsonl", rows), model.tokenizer)
    sources = (
        rows,
        iter(rows),
        pandas.DataFrame(rows),
        tmp_path / "rows.jsonl",
        dataset,
        en.data.Loader(dataset, 2),
    )
    found = [
        en.evaluation.evaluate(model, data, ["exact_match", "token_accuracy"], max_tokens=4)
        for data in sources
    ]
    assert all(
        each["exact_match"] == 2 / 3 and each["loss"] == pytest.approx(found[0]["loss"]) for each in found
    )
    assert found[0]["exact_match_interval"] == pytest.approx([0.354, 0.879], abs=1e-3)
    assert (found[0]["rows"], found[0]["cut_off"]) == (9, 9) and "token_accuracy" in found[0]
    some = en.data.Loader(dataset, 2, rows=np.array([8, 0]))
    assert en.evaluation.evaluate(model, some, "exact_match", max_tokens=4)["exact_match"] == 0.5


def test_a_datasets_rows_are_found_again_when_some_were_dropped(answered):
    model, rows = answered
    dataset = en.data.TokenDataset([chat("cat " * 99, "dog"), *rows[:2]], model.tokenizer, max_length=60)
    dataset.extend(rows[2:])
    assert [row.fields["level"] for row in dataset.source_rows(np.array([5, 1]))] == [1, 5]


def test_a_function_gets_what_trl_gives_a_reward(answered, capsys):
    (model, rows), seen = answered, {}

    def odd(prompts, completions, level, **others):
        seen.update(others, prompts=prompts, completions=completions)
        return [n % 2 or None for n in level]

    def plain(completions):
        return np.array([isinstance(text, str) for text in completions])

    found = en.evaluation.evaluate(model, rows, [odd, plain], max_tokens=4)
    assert (found["odd"], found["plain"]) == (1, 0) and "unused" not in capsys.readouterr().err
    assert [[*asked, *said] for asked, said in zip(seen["prompts"], seen["completions"])][:6] == seen[
        "messages"
    ][:6]
    assert seen["reference"][-1] == rows[-1]["messages"][1]["content"] and len(seen["completion_ids"][0]) == 4
    alone = en.evaluation.evaluate(model, [{"prompt": "cat"}], [plain], max_tokens=1)
    assert alone["plain"] == 1 and "loss" not in alone


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions, level: [1 / (n - 4) for n in level], "raised ZeroDivisionError.*, for Row 5"),
        (lambda completions, level: [1 for n in level if n != 2], "returned 0 scores for 1 row, for Row 3"),
        (lambda completions: [1], "returned 1 score for 9 rows, for the 9 rows from Row 1"),
        (lambda completions: 0.5, "returned 0.5, and not a list.*, for Row 1"),
        (lambda completions, level: [n if n < 7 else "good" for n in level], "returned 'good'.*, for Row 8"),
        (lambda completions, levels: levels, "takes 'levels', and can be given only"),
    ],
)
def test_a_faulty_function_is_named_with_its_row(answered, function, message):
    function.__name__ = "mine"
    with pytest.raises(en.InputError, match=f"The function mine {message}"):
        en.evaluation.evaluate(*answered, [function], max_tokens=1)


@pytest.mark.parametrize(
    ("row", "metric", "message"),
    [
        ({"prompt": "cat", "completion": "dog"}, "number", "Row 1: its answer 'dog' has no number"),
        ({"prompt": "cat", "completion": "dog"}, "json", "is not JSON"),
        ({"prompt": "cat"}, "exact_match", "no answer to compare with"),
        ({"prompt": "cat", "answer": "dog"}, "choice", "'choices' must be a list"),
        ({"prompt": "cat", "answer": 2, "choices": ["a", "b"]}, "choice", "none of its choices"),
        ({"input_ids": [1, 2]}, "exact_match", "no prompt to answer"),
        (chat("cat " * 500, "dog"), "exact_match", "Row 1: The prompt has"),
        ({"prompt": "cat", "completion": "dog"}, "exact", "Did you mean 'exact_match'"),
    ],
)
def test_a_row_that_cannot_be_scored_is_named(row, metric, message):
    with pytest.raises(en.InputError, match=message):
        en.evaluation.evaluate(tiny_model(), [row], [metric])


def test_choices_are_ranked_by_their_loss_as_answers():
    model, choices = tiny_model(), ["red", "cat", "dog", "bird", "runs here"]
    for prompt in "green", "sleeps today " * 8, "there":
        datasets = (en.data.TokenDataset([chat(prompt, text)], model.tokenizer) for text in choices)
        best = int(np.argmin([model.loss(each.batch(np.arange(1)))[0].item() for each in datasets]))
        rows = [
            {"prompt": prompt, "choices": choices, "answer": answer}
            for answer in (choices[best], best, "ABCDE"[best], choices[best - 1])
        ]
        assert en.evaluation.evaluate(model, rows, ["choice"])["choice"] == 0.75
