import math

import pytest
import torch
from helpers import build_model, sample

from wlu_mmdet import MNMS
from wlu_mmdet.models.yolo.variances import variances_to_edge_stds

STOCK = "yolov3_tiny_bccd"
META = dict(img_shape=(64, 96), ori_shape=(256, 192), scale_factor=(0.5, 0.25))


def blank_maps():
    """Outputs for a 64 x 96 image, as (1, anchor, attribute, row, column), with no objects."""
    maps = [torch.zeros(1, 3, 8, 64 // s, 96 // s) for s in (32, 16, 8)]
    for level in maps:
        level[:, :, 4:] = -20
    return maps, [torch.full_like(level[:, :, :4], -5) for level in maps]


def place(maps, row, column, objectness, class_score, anchor=0):
    maps[2][0, anchor, 4:6, row, column] = torch.tensor([objectness, class_score]).logit()


def predict(maps, variance_maps, **cfg):
    flat = ([level.flatten(1, 2) for level in outputs] for outputs in (maps, variance_maps))
    return build_model().bbox_head.predict_by_feat(*flat, [META], cfg, rescale=True)[0]


def test_candidates_equal_the_stock_heads(device):
    cfg = dict(conf_thr=0.3, score_thr=0.4, nms_pre=10_000)
    maps = [torch.randn(2, 24, 64 // s, 96 // s, device=device) for s in (32, 16, 8)]
    args = ([META, META], cfg, True, False)
    ours = build_model().bbox_head.predict_by_feat(maps, [m[:, :12] for m in maps], *args)
    stock = build_model(STOCK).bbox_head.predict_by_feat(maps, *args)
    for actual, expected in zip(ours, stock, strict=True):
        expected = expected[expected.scores.argsort(descending=True)]
        clipped = expected.bboxes.clamp(min=0).minimum(expected.bboxes.new_tensor([192, 256] * 2))
        assert len(actual) > 300
        assert torch.equal(actual.labels, expected.labels)
        torch.testing.assert_close(actual.scores, expected.scores)
        torch.testing.assert_close(actual.bboxes, clipped, atol=1e-3, rtol=0)


def test_uncertainty_after_rescaling_and_fusion_on_a_non_square_image():
    maps, variance_maps = blank_maps()
    place(maps, 3, 5, 0.9, 0.9, anchor=1)  # 16 x 30, centred on (44, 28)
    place(maps, 4, 5, 0.5, 0.9, anchor=1)  # 8 px lower
    variances = torch.tensor([0.01, 0.04, 0.09, 0.16])
    variance_maps[2][0, 1, :, 3, 5] = variances.logit()
    result = predict(maps, variance_maps, conf_thr=0.1, score_thr=0.1, nms=dict(type="MNMS"))

    weight = 0.45 * 22 / 38
    shift = 8 * weight / (0.81 + weight)
    std_x, std_y = math.hypot(8 * 0.1, 8 * 0.3) / 0.5, math.hypot(8 * 0.2, 15 * 0.4) / 0.25
    assert len(result) == 1
    assert result.bboxes[0].tolist() == pytest.approx([72, 52 + 4 * shift, 104, 172 + 4 * shift])
    torch.testing.assert_close(result.variances[0], variances)
    assert result.edge_stds[0].tolist() == pytest.approx([std_x, std_y, std_x, std_y])


def test_edge_stds_agree_with_sampling():
    coder = build_model().bbox_head.bbox_coder
    prior, mean = torch.tensor([[0.0, 0, 60, 20]]), torch.tensor([[0.5, 0.3, 0.4, -0.2]])
    variances = torch.tensor([[0.01, 0.02, 0.005, 0.01]])
    sampled = coder.decode(prior, mean + variances.sqrt() * torch.randn(50_000, 4), 16)
    stds = variances_to_edge_stds(variances, coder.decode(prior, mean, 16), torch.tensor([[16]]))
    torch.testing.assert_close(stds[0], sampled.std(dim=0), rtol=0.02, atol=0)


@pytest.mark.parametrize(
    ("cfg", "scores"),
    [
        (dict(score_thr=0.05), [0.81, 0.099, 0.095]),
        (dict(score_thr=0.05, nms_pre=1), [0.81]),  # stock keeps the best class score, 0.099
        (dict(score_thr=0.5), [0.81, 0.099]),
        (dict(score_thr=0.05, conf_thr=0.5), [0.81, 0.095]),
        (dict(score_thr=0.05, final_score_thr=0.5), [0.81]),
        (dict(conf_thr=0.99), []),
    ],
)
def test_thresholds(cfg, scores):
    maps, variance_maps = blank_maps()
    place(maps, 1, 1, 0.1, 0.99)
    place(maps, 3, 3, 0.9, 0.9)
    place(maps, 5, 5, 0.95, 0.1)
    result = predict(maps, variance_maps, **cfg)
    assert result.scores.tolist() == pytest.approx(scores)
    assert result.edge_stds.shape == (len(scores), 4)


def test_half_precision_does_not_overflow():
    maps, variance_maps = blank_maps()
    place(maps, 3, 3, 0.9, 0.9)
    maps[2][0, 0, 2, 3, 3] = 12
    result = predict([m.half() for m in maps], [m.half() for m in variance_maps], score_thr=0.5)
    assert result.bboxes.tolist() == [[0, 86, 192, 138]]
    assert result.edge_stds.isfinite().all()


def test_channels_last_outputs_are_left_alone():
    maps = [torch.randn(1, 24, 4, 6).to(memory_format=torch.channels_last) for _ in range(3)]
    before = [level.clone() for level in maps]
    build_model().bbox_head.predict_by_feat(maps, [m[:, :12] for m in maps], [META])
    torch.testing.assert_close(maps, before, rtol=0, atol=0)


def test_wlu_detector_gives_mnms_to_the_stock_head(device):
    test_cfg = dict(_delete_=True, score_thr=0.0, nms_pre=10_000, nms=dict(type="MNMS"))
    stock = build_model(STOCK, test_cfg=test_cfg).to(device).eval()
    for conv in stock.bbox_head.convs_pred:
        torch.nn.init.normal_(conv.bias, std=0.3)
        torch.nn.init.normal_(conv.weight, std=2)
    ours = build_model(STOCK, type="WLUDetector", test_cfg=test_cfg).to(device).eval()
    ours.load_state_dict(stock.state_dict())

    image = torch.randn(1, 3, 64, 96, device=device)
    with torch.no_grad():
        (candidates,) = stock.bbox_head.predict_by_feat(*stock(image), [{}], with_nms=False)
        actual = ours.predict(image, [sample()])[0].pred_instances
    expected = MNMS()(candidates)
    assert 0 < len(actual) == len(expected) < len(candidates)
    clipped = expected.bboxes.clamp(min=0).minimum(image.new_tensor([96, 64] * 2))
    torch.testing.assert_close(actual.scores, expected.scores)
    torch.testing.assert_close(actual.bboxes.sort(0)[0], clipped.sort(0)[0], atol=1e-3, rtol=0)
