"""LIBSVM's model files with unusual syntax."""

import json
from pathlib import Path

import numpy as np
import pytest

import svmqp

HEADER = "svm_type c_svc\nkernel_type rbf\ngamma 0.5\nnr_class 2\ntotal_sv 2\nrho 0.1\nlabel 1 -1\nnr_sv 1 1\n"
MODEL = HEADER + "SV\n1 1:2 \n-1 1:-2 \n"
ROWS = np.array([[1.0], [0.0], [-1.0]])
VALUES = np.exp(-0.5 * (ROWS[:, 0] - 2) ** 2) - np.exp(-0.5 * (ROWS[:, 0] + 2) ** 2) - 0.1


def load_text(text):
    Path("model").write_bytes(text.encode())
    return svmqp.load_model("model")


@pytest.mark.parametrize(
    "text",
    [
        MODEL + "\n \n",
        "\n" + MODEL.replace("\n", "\n\n"),
        MODEL.replace("\n", "\r\n"),
        "\ufeff" + MODEL,
        MODEL.replace(" ", "\t"),
        MODEL.removesuffix("\n"),
        MODEL.replace(HEADER, HEADER.replace("\n", " ")),
        MODEL.replace(HEADER, HEADER.replace(" ", "\n")),
        MODEL.replace(HEADER, "".join(reversed(HEADER.splitlines(keepends=True)))),
        MODEL.replace("label 1", "label +1").replace("gamma", "degree 3\ncoef0 0\ngamma"),
        MODEL.replace("nr_sv", "probA -2\nprobB 0.1\nnr_sv"),
    ],
)
def test_syntax_variants_give_the_same_model(text):
    model = load_text(text)
    assert model.decision_function(ROWS) == pytest.approx(VALUES)
    assert model.predict(ROWS).tolist() == [1, -1, -1]


def test_density_marks_of_a_one_class_model_are_kept():
    marks = "prob_density_marks " + " ".join(f"{k}.5" for k in range(10))
    model = load_text(f"svm_type one_class\nkernel_type linear\nnr_class 2\ntotal_sv 1\nrho 1\n{marks}\nSV\n0.5 1:2 \n")
    assert model.predict([[2], [1], [0]]).tolist() == [1, -1, -1]
    svmqp.export_libsvm(model, "again")
    assert marks in Path("again").read_text().splitlines()


def test_table_may_be_wider_than_support_vectors(run):
    load_text(MODEL)
    Path("a.csv").write_text("p,q,r,label\n2,0,0,1\n2,3,0,-1\n-2,0,0,-1\n")
    assert json.loads(run("predict model a.csv --label label --json").out)["accuracy"] == 1


def test_single_class_model_predicts_and_exports(run, run_libsvm):
    Path("train.svm").write_text("4 1:1\n4 1:2\n")
    run_libsvm("svm-train train.svm model")
    assert run("predict model train.svm").out.split() == ["4", "4"]
    assert "one class alone" in run("verify train.svm model --C 1").err
    run("export model again")
    assert "(2/2)" in run_libsvm("svm-predict train.svm again predicted")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (MODEL.replace("gamma 0.5\n", ""), "no gamma line"),
        (MODEL.replace("c_svc", "svdd"), "svm_type 'svdd'"),
        (MODEL.replace("nr_sv", "colour 3\nnr_sv"), "line 8: 'colour' is not a keyword"),
        (MODEL.replace("c_svc", "nu_svc").replace("rho 0.1", "rho -nan"), "nu is too small"),
        (MODEL + "1 1:3\n", "total_sv is 2, and it has 3"),
        (MODEL.replace("-1 1:-2", "1:-2"), "line 11 does not start with"),
        (MODEL.replace("1:2 ", "1:2 2:1").removesuffix("\n"), "no newline; if it is whole, add one"),
        ("solver_type L2R_L2LOSS_SVC_DUAL\nnr_class 2\n", "from LIBLINEAR"),
    ],
)
def test_invalid_model_error_names_the_cause(text, cause):
    with pytest.raises(svmqp.InputError, match=cause):
        load_text(text)


@pytest.mark.parametrize("weights", ["-w1 0", "-w2 0", "-w3 0", "-w1 0 -w2 0"])
@pytest.mark.parametrize("class_count", [2, 3])
def test_class_weight_of_zero_predicts_as_svm_predict(run_libsvm, weights, class_count):
    rows = np.arange(1.0, 2 * class_count + 1)[:, None]
    Path("data").write_text("".join(f"{(row + 1) // 2:.0f} 1:{row}\n" for row in rows[:, 0]))
    run_libsvm(f"svm-train -q {weights} data model")
    run_libsvm("svm-predict data model expected")
    assert svmqp.load_model("model").predict(rows).tolist() == np.loadtxt("expected").tolist()


def test_export_has_no_subnormal_numbers(run_libsvm):
    rows = np.array([[-1, 1e-310], [1, 5e-324], [2, 0.5]])
    fitted = svmqp.SVC().fit(rows, [0, 1, 1])
    svmqp.export_libsvm(fitted, "model", rows)
    run_libsvm("svm-predict model.input model predictions")
    assert np.loadtxt("predictions").tolist() == fitted.predict(rows).tolist()


def test_verify_takes_a_class_weight_of_zero(run, run_libsvm):
    Path("data").write_text("1 1:1\n1 1:2\n2 1:4\n2 1:5\n3 1:8\n3 1:9\n")
    run_libsvm("svm-train -q -w1 0 -e 1e-8 data model")
    assert run("verify data model --C 1 --weight 1=0 --tol 1e-5").status == 0
