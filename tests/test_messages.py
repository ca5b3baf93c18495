"""Each interface renders the options that an error or a finding suggests."""

import doctest

import pytest
from helpers import get_finding, make_frame, write_file

import tabular
from tabular import messages
from tabular.messages import Option, make_message


def test_docstring_examples():
    assert doctest.testmod(messages) == (0, 3)


@pytest.mark.parametrize(
    ("option", "flag", "keyword"),
    [
        (Option("max_steps"), "--max-steps", "`max_steps`"),
        (Option("force", True), "--force", "force=True"),
        (Option("drop", "a {b}"), "--drop 'a {b}'", 'drop="a {b}"'),
        (Option("na", ("x", "y")), "--na x --na y", 'na=["x", "y"]'),
    ],
)
def test_option_renders_as_flag_or_keyword(option, flag, keyword):
    user_text = "{0} --drop"
    message = make_message(t"{user_text}: {option}")
    assert message.render("terminal") == f"{user_text}: {flag}"
    assert message.render("python") == f"{user_text}: {keyword}"


def test_error_has_cause_evidence_and_suggestions(cli, tmp_path):
    path = write_file(tmp_path / "a.csv", "x,label\n1,a\noops,b\n")
    with pytest.raises(tabular.InputError, match='on_bad_row="skip"') as raised:
        tabular.check(path, "label", numeric="x")
    (problem,) = raised.value.problems
    assert problem.evidence == {"column": "x", "values": ["oops"]}
    assert Option("na", ("oops",)) in problem.suggestions[0].options
    assert raised.value.render("http") == problem.cause.text
    assert "--on-bad-row skip" in cli("check", path, "--label=label", "--numeric=x")[1]["error"]


def test_finding_keeps_its_options_through_json():
    result = tabular.check(make_frame().assign(leak=lambda frame: frame.label), "label")
    fields = get_finding(result, "label_leakage")
    assert "--drop" in fields["advice"]
    assert "--drop" not in tabular.Finding(**fields).advice
    assert tabular.Finding(**fields).render_advice("terminal") == fields["advice"]
    assert "--drop" not in repr(result)
