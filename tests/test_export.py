import io
import json
import re

import numpy as np
import pytest
import torch
from helpers import ROOT, clustered, load_config, run
from mmdet.registry import MODELS
from mmengine.config import ConfigDict
from PIL import Image

from wlu_mmdet import Predictor
from wlu_mmdet.apis.export import export, operators
from wlu_mmdet.apis.export.runtime import run_graph
from wlu_mmdet.cli import main
from wlu_mmdet.core.table import CALIBRATED
from wlu_mmdet.engine.configs.files import copy_config
from wlu_mmdet.engine.onnx import open_session
from wlu_mmdet.postprocess.nms import nms_leaders

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")


@pytest.fixture(scope="module")
def exported(demo_dir, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    main(["export", str(demo_dir / "model.pth"), "--out", str(path), "--level", "0.8"])
    return path


def test_one_standard_graph_that_describes_itself(exported):
    model = onnx.load(exported)
    assert {node.domain for node in model.graph.node} == {""}
    assert "NonMaxSuppression" in {node.op_type for node in model.graph.node}
    assert [each.name for each in model.graph.input] == ["images"]
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert metadata["classes"] == ["warm", "cool"]
    assert metadata["preprocessing"]["size"] == [128, 128]
    assert metadata["intervals"] == dict(level=0.8, joint=False)


def assert_tensorrt_takes(path):
    """By docs/operators.md of github.com/onnx/onnx-tensorrt, for TensorRT 10.15."""
    types = onnx.TensorProto
    floats, numbers = {types.FLOAT}, {types.FLOAT, types.INT32, types.INT64}
    table = {
        "Clip Conv CumSum Exp Floor Gemm LeakyRelu Log MatMul MaxPool NonMaxSuppression NonZero "
        "Reciprocal Resize Sigmoid Softplus Sqrt Tanh InstanceNormalization Round": floats,
        "Abs Add ArgMax Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Neg Pad "
        "Pow Range ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu ScatterElements Sub "
        "TopK": numbers,
        "Concat ConstantOfShape Expand Flatten Gather GatherElements GatherND Identity Reshape "
        "Shape Slice Split Squeeze Tile Transpose Unsqueeze Where": {*numbers, types.BOOL},
        "And Not Or Xor": {types.BOOL},
        "Cast": {*numbers, types.BOOL, types.UINT8},
    }
    listed = {name: kinds for names, kinds in table.items() for name in names.split()}
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    kinds = {each.name: each.data_type for each in graph.initializer}
    for each in (*graph.input, *graph.value_info, *graph.output):
        kinds[each.name] = each.type.tensor_type.elem_type
    assert types.DOUBLE not in kinds.values()
    used = {(node.op_type, kinds[node.input[0]]) for node in graph.node if node.input}
    assert not {(name, kind) for name, kind in used if kind not in listed.get(name, ())}


def test_only_operators_and_types_that_tensorrt_lists(exported, tmp_path):
    assert_tensorrt_takes(exported)
    with_branch = ROOT / "tests/released/0.1.0/upgraded/model.pth"
    main(["export", str(with_branch), "--out", str(tmp_path / "model.onnx")])
    assert_tensorrt_takes(tmp_path / "model.onnx")


def test_a_batch_of_real_images_equals_pytorch(exported, demo_dir):
    paths = sorted((demo_dir / "scenes" / "val").glob("*.png"))[:5]
    actual = run_graph(open_session(exported), images=np.stack([Image.open(p) for p in paths]))
    for index, expected in enumerate(Predictor(demo_dir / "model.pth", level=0.8)(paths)):
        rows = actual["image_index"] == index
        np.testing.assert_allclose(actual["boxes"][rows], expected.bboxes, atol=0.01)
        for name in ("scores", "labels", "edge_stds", *CALIBRATED):
            np.testing.assert_allclose(actual[name][rows], expected[name], atol=0.01)


def test_the_documented_example_needs_no_torch(exported, demo_dir):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "export.md").read_text(), re.DOTALL)[
        1
    ]
    photo = exported.with_name("photo.jpg")
    Image.open(demo_dir / "scenes" / "val" / "0001.png").crop((0, 0, 128, 70)).resize(
        (384, 210)
    ).save(photo)
    output = run("-c", f"import sys; sys.modules['torch'] = None\n{code}", cwd=exported.parent)
    predictor = Predictor(demo_dir / "model.pth")
    found = predictor(photo)
    name, _, *box = output.splitlines()[0].replace("[", "").replace("]", "").split()[:6]
    assert name == predictor.classes[found.labels[0]]
    assert list(map(float, box)) == pytest.approx(found.bboxes[0].tolist(), abs=0.1)


def test_a_graph_that_traced_wrongly_is_not_written(demo_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(operators, "find_leaders", lambda boxes, *_: torch.arange(boxes.size(0)))
    with pytest.raises(RuntimeError, match="disagree"):
        export(demo_dir / "model.pth", out=tmp_path / "model.onnx")
    assert not any(tmp_path.iterdir())


def test_the_graphs_groups_equal_ours():
    class Groups(torch.nn.Module):
        def forward(self, boxes, labels):
            return operators.find_leaders(boxes, labels, 0.4)

    file, example = io.BytesIO(), clustered(7)
    legacy = dict(dynamo=False) if torch.__version__ >= "2.5" else {}
    names = dict(input_names=["boxes", "labels"], dynamic_axes=dict(boxes=[0], labels=[0]))
    torch.onnx.export(
        Groups(), (example.bboxes, example.labels), file, opset_version=17, **names, **legacy
    )
    session = open_session(file.getvalue())
    for count in (0, 1, 30, 900):
        found = clustered(count, classes=1 + count % 7, seed=count)
        (leaders,) = session.run(
            None, dict(boxes=found.bboxes.numpy(), labels=found.labels.numpy())
        )
        assert leaders.tolist() == nms_leaders(found.bboxes, found.labels, 0.4).tolist()


@pytest.mark.parametrize("name", ["yolox", "fcos"])
def test_other_heads_with_padding_export(name, tmp_path):
    cfg = load_config(f"{name}_r18_deeppcb")
    cfg.test_dataloader.dataset.pipeline[1].scale = (96, 96)
    cfg.test_dataloader.dataset.pipeline.insert(
        2, ConfigDict(type="Pad", pad_to_square=True, pad_val=dict(img=(114,) * 3))
    )
    model = MODELS.build(copy_config(cfg).model)
    for weight in model.parameters():
        if weight.dim() == 4:  # so that scores differ by more than rounding
            torch.nn.init.kaiming_normal_(weight)
    torch.save(model.state_dict(), tmp_path / "model.pth")
    assert export(tmp_path / "model.pth", config=cfg, out=tmp_path / "model.onnx") > 50
    assert_tensorrt_takes(tmp_path / "model.onnx")
