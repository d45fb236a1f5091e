import pytest
import torch
from helpers import clustered, instances

from wlu_mmdet import UncertaintyScore
from wlu_mmdet.postprocess import ImageSizes, PostProcessor
from wlu_mmdet.postprocess.instances import from_instances, to_instances
from wlu_mmdet.postprocess.rescore import EdgeScore, GaussianScore

META = dict(img_shape=(100, 200), ori_shape=(400, 400), scale_factor=(0.5, 0.25))
APART = [[0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10]]
RESCORE = dict(type="UncertaintyScore", delta=1e-4)


def postprocess(cfg, *batch, rescale=True):
    sizes = ImageSizes.of([META] * len(batch), rescale, "cpu")
    return to_instances(PostProcessor.parse(cfg)(from_instances(batch), sizes), len(batch))


def uncertain_first():
    variances = torch.tensor([[0.1, 0.3, 0.1, 0.1], [0.1] * 4, [0.0] * 4])
    return instances(APART, [0.8, 0.6, 0.25], [0, 1, 2], variances=variances)


def test_uncertainty_score():
    candidates = uncertain_first()
    result = UncertaintyScore(delta=1e-4)(candidates)
    assert result.scores.tolist() == pytest.approx([0.3, 0.25, 0.2])
    assert result.labels.tolist() == [1, 2, 0]
    assert torch.equal(result.variances, candidates.variances[[1, 2, 0]])
    assert torch.equal(candidates.scores, uncertain_first().scores)


def test_the_other_scores():
    variances, stds = torch.tensor([[0.01, 0.04, 0.09, 0.04]]), torch.tensor([[1.0, 2, 3, 10]])
    box = instances([[0, 0, 10, 20]], [0.5], variances=variances, edge_stds=stds)
    assert GaussianScore()(box).scores.item() == pytest.approx(0.5 * 0.8)
    assert EdgeScore(strength=4)(box).scores.item() == pytest.approx(1 / (1 + 2.7182818))
    assert EdgeScore(strength=4, neutral=0.25)(box).scores.item() == pytest.approx(0.5)


def test_uncertainty_score_needs_variances():
    with pytest.raises(ValueError, match="needs `variances`"):
        UncertaintyScore()(instances(APART, [1, 1, 1]))


@pytest.mark.parametrize(
    ("cfg", "labels"),
    [
        ({}, [0, 1, 2]),
        (dict(nms_pre=-1, max_per_img=-1), [0, 1, 2]),
        (dict(max_per_img=2), [0, 1]),
        (dict(rescore=RESCORE, nms_pre=2), [1, 2]),
        (dict(rescore=RESCORE, final_score_thr=0.22), [1, 2]),
        (dict(rescore=RESCORE, score_thr=0.22), [1, 2, 0]),
        (dict(min_bbox_size=19), [0, 1, 2]),  # in pixels of the original, as in stock
        (dict(min_bbox_size=20), []),
        (dict(rescore=RESCORE, final_score_thr=1, nms=dict(type="MNMS")), []),
    ],
)
def test_keys(cfg, labels):
    (result,) = postprocess(cfg, uncertain_first())
    assert result.labels.tolist() == labels
    assert result.variances.shape == (len(labels), 4)


@pytest.mark.parametrize(
    ("rescale", "box", "stds"),
    [(True, [0, 40, 400, 400], [2, 8, 6, 16]), (False, [0, 10, 200, 100], [1, 2, 3, 4])],
)
def test_rescales_and_clips(rescale, box, stds):
    boxes = [[210, 0, 230, 10], [-5, 10, 210, 120]]  # the first lies in the padding
    candidates = instances(boxes, [0.9, 0.8], edge_stds=torch.tensor([[1.0, 2, 3, 4]] * 2))
    (result,) = postprocess(dict(max_per_img=1), candidates, rescale=rescale)
    assert result.bboxes.tolist() == [box]
    assert result.edge_stds.tolist() == [stds]


@pytest.mark.parametrize(
    "nms", [dict(type="MNMS"), dict(type="soft_nms"), dict(max_num=9, class_agnostic=True)]
)
def test_a_batch_gives_what_its_images_give_alone(nms):
    cfg = dict(nms=nms, nms_pre=150, max_per_img=12)
    batch = [clustered(count, extent=80.0, seed=count) for count in (200, 0, 7, 160, 0)]
    for together, candidates in zip(postprocess(cfg, *batch), batch, strict=True):
        (alone,) = postprocess(cfg, candidates)
        torch.testing.assert_close(dict(together.items()), dict(alone.items()))


def test_edges_move_by_their_shifts_before_they_are_rescaled():
    candidates = from_instances([instances([[10, 10, 20, 20]], [0.5])])
    candidates.shifts = torch.tensor([[1.0, -2, 3, 0]])
    sizes = ImageSizes.of([META], True, "cpu")
    result = PostProcessor(correct_edges=True)(candidates, sizes)
    assert (result.bboxes.tolist(), result.shifts.tolist()) == ([[22, 32, 46, 80]], [[0] * 4])
    assert PostProcessor()(candidates, sizes).bboxes.tolist() == [[20, 40, 40, 80]]


def test_fuses_before_it_clips():
    candidates = instances([[-2, 0, 10, 10], [1, 0, 10, 10]], [0.75, 0.5])
    (result,) = postprocess(dict(nms=dict(type="MNMS")), candidates, rescale=False)
    assert result.bboxes.tolist() == [[0, 0, 10, 10]]


@pytest.mark.parametrize(
    ("cfg", "error", "message"),
    [
        (dict(nms=dict(type="MNMS", iou_threshold=45)), ValueError, "iou_threshold"),
        (dict(nms=dict(type="MNMS", iou=0.5)), TypeError, "iou"),
        (dict(nms=dict(type="mnms")), ValueError, "mnms.*MNMS"),
        (dict(rescore=dict(type="UncertaintyScore", delta=0)), ValueError, "delta"),
    ],
)
def test_mistakes_are_named(cfg, error, message):
    with pytest.raises(error, match=message):
        postprocess(cfg, uncertain_first())
