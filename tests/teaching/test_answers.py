import csv
import json
from fractions import Fraction
from pathlib import Path

import pytest

import svmqp
from svmqp.teaching.answer_file import read_answer

THREE_POINT_PROBLEM = svmqp.Problem([[0, 0], [1, 2], [3, 1]], [0, 1, 1])
MODEL = {"w": [Fraction(1, 2), Fraction(-1, 4)], "b": [-2]}
ALPHA = {"alpha": [Fraction(1, 4), 0, Fraction(1, 4)]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("w = 0.5, -0.25\nb = -2", MODEL),
        ("\ufeffW: (1/2; −1/4), b = − 2  # by hand\r\n", MODEL),
        ("w = 0.5, -0.25\nb = -2".encode("utf-16"), MODEL),
        ("w₁ = ½\nw_2 = -¼\nbias = -2.", MODEL),
        ("w[0] = .5\nw[1] = -2.5e-1\nb = -4/2 = -2", MODEL),
        ("w = 0,5; -0,25\nb = -2,0", MODEL),
        ('{"w": [0.5, -0.25], "b": -2, "time": {"b": 1}}', MODEL),
        ("w = np.array([[ 0.5, -0.25]])\nb = np.float64(-2.0)", MODEL),
        ("w = [Fraction(1, 2), Fraction(-1, 4)]\nb = -2", MODEL),
        ("w <- c(0.5, -0.25)\nb <- -2", MODEL),
        ("$w\n[1]  0.50 -0.25\n\n$b\n[1] -2\n", MODEL),
        ("w =\n\n   1.0e-01 *\n\n    5.0000\n   -2.5000\n\nb =\n\n    -2\n", MODEL),
        ("w = [1//2, -1//4]; b = -2 // Julia", MODEL),
        (r"$w^* = \left(\frac{1}{2}, -\tfrac{1}{4}\right)^T$, $b = -2$", MODEL),
        ("w1,w2,b\n0.5,-0.25,-2", MODEL),
        ("Name: A. Student (3rd year)\n- w = 0.5, -0.25\n- b = -2\nmargin = 4/sqrt(5)", MODEL),
        ("w1 = 0.5\nw2 = -0.25\nw0 = -2", MODEL),
        ("w = (0.5, -0.25), w₀ = -2", MODEL),
        ("w0,w1,w2\n-2,0.5,-0.25", MODEL),
        ('{"w": [0.5, -0.25], "w_0": -2}', MODEL),
        ("θ = (0.5, -0.25)\nθ₀ = -2", MODEL),
        (r"\hat{\beta} = (0.5, -0.25), \hat{\beta}_0 = -2", MODEL),
        ("β0 = -2, β1 = 0.5, β2 = -0.25", MODEL),
        ("w = 0.5, -0.25\nbeta_0 = -2", MODEL),
        ("1. weight vector: 0.5, -0.25\n2. bias term: -2", MODEL),
        ("Weights (w): 0.5, -0.25\nBias (b): -2", MODEL),
        ("w = 0.5, -0.25 and offset = -2", MODEL),
        ("model.coef_ = [[0.5, -0.25]]\nmodel.intercept_ = [-2]", MODEL),
        ("0.25 0 0.25 w0 = -2", ALPHA | {"b": [-2]}),
        ("β0 = -1/4, β1 = 0, β2 = 1/4", {"beta": [Fraction(-1, 4), 0, Fraction(1, 4)]}),
        ("alpha\n0.25\n0\n1/4\n", ALPHA),
        ("0.25\n0\n0.25", ALPHA),
        ("alpha\n1/4 ≈ 0.3\n0\n1/4 = 0.25", ALPHA),
        ("1,0.25\n2,0\n3,0.25", ALPHA),
        ("alpha\n0,25\n0\n0,25", ALPHA),
        ("α₁ = α₃ = 1/4, α₂ = 0", ALPHA),
        ("row;alpha;comment\n2;0;\n1;0,25;free\n3;0,25;\n;;\n", ALPHA),
        (",alpha\n0,0.25\n1,0.0\n2,0.25", ALPHA),
        ('"","x"\n"1",0.25\n"2",0\n"3",0.25', ALPHA),
        ("   alpha\n0   0.25\n1   0.00\n2   0.25", ALPHA),
        ("| row | α |\n|---|--:|\n| 1 | 1/4 |\n| 2 | 0 |\n| 3 | 1/4 |", ALPHA),
        ("alpha,b\n0.25,-2\n0,-2\n0.25,-2", ALPHA | {"b": [-2]}),
        ("row,alpha\n1,0.25\n2,0\n3,0.25\n\nw = 0.5, -0.25\nb = -2", ALPHA | MODEL),
    ],
)
def test_answer_syntax_variants_are_parsed(write_file, text, expected):
    answer = read_answer(write_file("a.txt", text), THREE_POINT_PROBLEM)
    assert {name: list(each.values) for name, each in answer.fields.items()} == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no answer in it"),
        ("b = 1", "has no answer in it"),
        ("alpha\n1\n\none\n1", "line 4: 'one' is not a number"),
        ("row,alpha\n1,1\n2,?\n3,1", "line 3: '?' is not a number"),
        ("Here is a try\nw = 1, 2", "line 1: 'Here is a try' is not a number"),
        ("w = 1, nan", "line 1: 'nan' is not a number"),
        ("w = 1 - 3", "line 1"),
        ("w = 1½, 1", "line 1"),
        ("w = 1, 2**3", "line 1"),
        ("w = 1, 2\nb = 1/0", "line 2: 1/0 divides by zero"),
        ("w = 1, 1e99999999999", "too large"),
        ("w = 1, " + "9" * 9000, "too large"),
        ("w = 1, 2\nw = 3, 4", "line 2: w is given a second time"),
        ("w = open('made', 'w'), 1", "is not a number"),
        ("alpha\n1\n1", "2 values for α, but the data has 3 rows"),
        ("w = 1, 2, 3", "3 values for w, but the data has 2 features"),
        ("w1 = 1, w2 = 2, w3 = 3", "give the intercept separately, as b"),
        ("w = 1, 2\nw0 = 3\nb = 3", "gives the intercept twice"),
        ('{"w": [1, 2], "b": 1, "b": 2}', "b is given a second time"),
        ("alpha1 = 1\nalpha3 = 1", "each of α1 to α3"),
        ("0\n" * 50_000, "too long"),
        (b"PK\x03\x04\0\0", "not text"),
    ],
    ids=lambda each: repr(each[:20]),
)
def test_an_answer_that_cannot_be_read_gets_one_line_and_exit_status_2(run, write_file, text, cause):
    write_file("three.csv", "x1,x2,label\n0,0,a\n1,2,b\n3,1,b\n")
    status, out, err = run("verify three.csv", write_file("a.txt", text))
    assert (status, out, err.count("\n"), Path("made").exists()) == (2, "", 1, False)
    assert cause in err


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("w = 1, 2\nb = -1/3 ≈ -0.33  # comment", ()),
        ("w = (1/2, 1/3) ≈ (0.5, 0.333)", ()),
        ("w = 1, 2\nmargin = 7", ("margin",)),
        ("w = 1, 2; margin = 2/|w| = 7; b = 1", ("margin",)),
        ("w = 1, 2\n‖w‖ = 7\nξ = 0, 0, 0\nf(x) = x1 + 2 x2\n1/w = 3", ("‖w‖", "ξ", "f(x)", "1/w")),
        ("w = 1, 2\nrho = 7", ("rho",)),
        ("w = 1, 2\nb = 1 = 7", ("'= 7' on line 2",)),
        ("w = 1, 2\nb = 1/3 ≈ 0.5", ("'= 0.5' on line 2",)),
        ("w = 1, 2\nName: A. Student\n7", ("Name", "line 3")),
        ('{"w": [1, 2], "margin": 7}', ("margin",)),
        ("row,alpha,slack\n1,1,7\n2,1,7\n3,1,7\nmargin 7", ("slack", "line 5")),
    ],
)
def test_everything_that_is_not_checked_is_listed(write_file, text, expected):
    assert read_answer(write_file("a.txt", text), THREE_POINT_PROBLEM).unchecked == expected


@pytest.mark.parametrize("arguments", ["a.txt", "a.txt a.txt", "a.txt --json"])
def test_every_output_format_names_the_unchecked_lines(run, write_file, arguments):
    write_file("a.txt", "w = 12/13, 8/13\nmargin = 7")
    assert "Not checked: margin." in run(f"verify five.csv {arguments} --csv grades.csv").out
    assert "Not checked: margin." in Path("grades.csv").read_text()


def test_the_outcome_comes_first(run, write_file):
    right, wrong = (run("verify five.csv", write_file("a.txt", f"w = 12/13, 8/13\nb = {b}")) for b in ("-31/13", "0"))
    assert (right.status, right.out[:5], wrong.status, wrong.out[:5]) == (0, "PASS:", 1, "FAIL:")


def test_many_files_give_one_table_and_a_csv_and_one_bad_file_stops_nothing(run, write_file):
    run("solve five.csv --save model")
    files = {"bad.txt": "alpha\n1\nx", "right.txt": "w = 0.92, 0.62", "=wrong.txt": "alpha = 1, 0, -0.4, 0, 1"}
    paths = [write_file(*each) for each in files.items()]
    status, out, _ = run("verify five.csv --csv marks.csv", *paths, "model", "absent")
    assert (status, out.splitlines()[0]) == (2, "Of 5 answers: 2 pass, 1 fail, 2 unreadable.")
    rows = list(csv.DictReader(Path("marks.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert [row["result"] for row in rows] == ["unreadable", "pass", "fail", "pass", "unreadable"]
    assert ("line 3" in rows[0]["why"], rows[1]["digits"], rows[2]["file"]) == (True, "2", "'=wrong.txt")
    status, out, _ = run("verify five.csv right.txt =wrong.txt --json")
    assert (status, [each["passed"] for each in json.loads(out)["answers"]]) == (1, [True, False])


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("five.csv --overwrite", "command's inputs"),
        ("a.txt --overwrite", "command's inputs"),
        ("old.csv", "exists already"),
    ],
)
def test_the_csv_never_overwrites_an_input_or_an_existing_file(run, write_file, target, cause):
    write_file("a.txt", "w = 1, 1")
    write_file("old.csv", "marks")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    outcome = run(f"verify five.csv a.txt --csv {target}")
    assert outcome.status == 2
    assert cause in outcome.err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_options_define_the_problem_of_a_typed_answer(run, write_file):
    write_file("line.csv", "x,y\n0,0\n2,2\n")
    write_file("a.txt", "w = 1/2\nb = 1/2")
    assert [run(f"verify line.csv a.txt --kind svr --epsilon {each}").status for each in (0.5, 0.1)] == [0, 1]
    run("solve five.csv --save model")
    assert "with the linear kernel, not rbf" in run("verify five.csv model --kernel rbf").err


@pytest.mark.parametrize("minus", ["-", "−"])
def test_the_class_plus_is_positive(run, write_file, minus):
    write_file("signs.csv", f"x1,x2,class\n3,3,+\n1,1,{minus}\n4,3,+\n0,1,{minus}\n")
    result = json.loads(run("explain signs.csv --json").out)
    assert (result["w"], result["b"]) == ([0.5, 0.5], -2)
    assert run("verify signs.csv", write_file("a.txt", "w = 1/2, 1/2\nb = -2")).status == 0
    assert run("explain signs.csv --kernel rbf --report out").status == 0
