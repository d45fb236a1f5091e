import pytest
import torch
from helpers import build_model, clustered, instances, sample

from wlu_mmdet.core.boxes import box_iou
from wlu_mmdet.models.yolo.overlaps import find_overlaps
from wlu_mmdet.models.yolo.priors import priors_for
from wlu_mmdet.models.yolo.targets import assign_targets

pytestmark = pytest.mark.slow

STOCK = "yolov3_tiny_bccd"


def total(losses):
    return sum(sum(levels) for levels in losses.values())


def targets_for(boxes, ignored=None):
    """The targets of one 64 x 96 image, on levels of stride 32, 16 and 8."""
    maps = [torch.zeros(1, 24, 64 // stride, 96 // stride) for stride in (32, 16, 8)]
    return assign_targets(build_model().bbox_head, maps, [instances(boxes)], [ignored])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bbox_head.one_hot_smoother": 0.1},
        {f"bbox_head.loss_{name}.reduction": "mean" for name in ("cls", "conf", "xy", "wh")},
    ],
    ids=["plain", "smoothed", "mean"],
)
def test_losses_and_gradients_equal_the_stock_heads(options, device):
    stock = build_model(STOCK, **options).to(device)
    ours = build_model(STOCK, type="WLUDetector", **options).to(device)
    ours.load_state_dict(stock.state_dict())
    crowd = clustered(30, extent=60.0)
    batch = [
        sample(crowd.bboxes + 14, crowd.labels, (128, 160)),
        sample(),
        sample([[5, 8, 150, 120], [60, 30, 110, 100]], [2, 1], (128, 160)),
    ]
    images, batch = torch.randn(3, 3, 128, 160, device=device), [s.to(device) for s in batch]
    expected, actual = stock.loss(images, batch), ours.loss(images, batch)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)
    (total(expected) + total(actual)).backward()
    torch.testing.assert_close(
        *([p.grad for p in model.bbox_head.convs_pred.parameters()] for model in (ours, stock)),
        rtol=1e-3,
        atol=1e-4,
    )


def test_box_losses_are_nll_tanh_of_the_positive_alone():
    head = build_model().bbox_head
    maps = [torch.zeros(1, 24, 64 // s, 96 // s) for s in (32, 16, 8)]
    variance_maps = [torch.zeros_like(m[:, :12]) for m in maps]
    variance_maps[2][0, :4, 2, 5] = torch.tensor([0.04, 0.04, 0.25, 0.25]).logit()
    maps[2][0, 2:4, 2, 5] = 1.0
    box = torch.tensor([44.8, 19.2] * 2) + torch.tensor([-5, -6.5, 5, 6.5])  # the smallest anchor
    losses = head.loss_by_feat(maps, variance_maps, [instances(box)], [{}])
    assert sum(losses["loss_xy"]).item() == pytest.approx(2 * 0.0591775, rel=1e-4)
    assert sum(losses["loss_wh"]).item() == pytest.approx(2 * 2.2296675, rel=1e-4)


@pytest.mark.parametrize(
    "assigner",
    [
        {},
        dict(gt_max_assign_all=False, min_pos_iou=0.3),
        dict(pos_iou_thr=0.3, neg_iou_thr=(0.01, 0.4)),
    ],
)
@pytest.mark.parametrize("seed", range(4))
def test_targets_equal_the_stock_assigners(seed, assigner, device):
    head = build_model(**{f"train_cfg.assigner.{k}": v for k, v in assigner.items()}).bbox_head
    torch.manual_seed(seed)
    batch = []
    for count in (60, 0, 3):  # whole pixels make ties, and IoUs of exactly 0.5
        centres, reach = torch.randint(128, (count, 2)), torch.randint(1, 70, (count, 2))
        reach = reach // (1 + 3 * seed) + 1
        boxes = torch.cat([centres - reach, centres + reach], dim=1)
        batch.append(instances(boxes, labels=torch.randint(3, (count,))).to(device))
    grids = [(128 // stride, 160 // stride) for stride in (32, 16, 8)]
    priors = head.prior_generator.grid_priors(grids, device=device)
    flags = [head.responsible_flags(grids, objects.bboxes, device) for objects in batch]
    maps = [torch.zeros(3, 24, *grid, device=device) for grid in grids]
    stock = head.get_targets([priors] * 3, flags, batch)
    ours = assign_targets(head, maps, batch, [None] * 3)
    for level, expected, negative in zip(ours, *stock, strict=True):
        positive = expected[..., 4] > 0
        assert torch.equal(torch.stack([level.images, level.anchors], 1), positive.nonzero())
        assert torch.equal(level.counted, positive | negative.bool())
        assert torch.equal(level.labels, expected[positive][:, 5:].argmax(dim=1))
        torch.testing.assert_close(level.coordinates, expected[positive][:, :4])


@pytest.mark.parametrize("min_iou", [0.0, 0.05, 0.5])
def test_overlaps_hold_every_pair_that_matters_and_few_others(min_iou):
    maps = [torch.zeros(2, 24, 320 // stride, 416 // stride) for stride in (32, 16, 8)]
    priors = priors_for(build_model().bbox_head, maps)
    centres, reach = 416 * torch.rand(2, 50, 2), 200 ** torch.rand(2, 50, 2)
    boxes = torch.cat([centres - reach, centres + reach], dim=2)
    expected = box_iou(boxes.view(-1, 1, 4), priors.boxes)
    objects, anchors, ious = find_overlaps(priors, boxes, torch.full((2, 50), min_iou))
    assert torch.equal(anchors // len(priors.boxes), objects // 50)
    found = torch.zeros_like(expected).index_put_((objects, anchors % len(priors.boxes)), ious)
    wanted = expected > min_iou
    assert torch.equal(found[wanted], expected[wanted])
    assert len(ious) < 3 * wanted.sum()


@pytest.mark.parametrize(
    ("box", "cell"),
    [
        ([86, 20, 106, 34], (3, 11)),
        ([88, 20, 120, 34], (3, 11)),
        ([-30, 20, 10, 34], (3, 0)),
        ([22, 54, 32, 74], (7, 3)),
        ([22, -40, 32, 12], (0, 3)),
    ],
)
def test_a_centre_on_or_over_the_border_trains_the_nearest_cell(box, cell):
    *coarse, fine = targets_for([box])
    assert not any(len(level.anchors) for level in coarse)
    assert {divmod(anchor // 3, 12) for anchor in fine.anchors.tolist()} == {cell}


@pytest.mark.parametrize("box", [[100, 10, 120, 30], [-30, -30, -5, -5], [20, 20, 20, 40]])
def test_a_box_with_nothing_to_see_is_no_target(box):
    assert all(level.counted.all() and not len(level.anchors) for level in targets_for([box]))


def test_ignore_regions_are_not_background_but_objects_in_them_count():
    fine = targets_for([[7, 5.5, 17, 18.5]], ignored=instances([[0, 0, 30, 16]]))[2]
    expected = torch.ones(8, 12, 3, dtype=torch.bool)
    expected[:2, :4] = False
    expected[1, 1, 0] = True
    assert fine.anchors.tolist() == [(1 * 12 + 1) * 3]
    assert torch.equal(fine.counted.view(8, 12, 3)[:2], expected[:2])
    assert fine.counted.view(8, 12, 3)[3:].all()


@pytest.mark.parametrize(
    "options", [{}, dict(name=STOCK, type="WLUDetector")], ids=["gaussian", "stock"]
)
def test_an_ignored_image_teaches_nothing(options):
    ignored = sample()
    ignored.ignored_instances = instances([[0, 0, 96, 64]])
    assert total(build_model(**options).loss(torch.randn(2, 3, 64, 96), [ignored] * 2)) == 0


def test_a_batch_without_boxes_reaches_every_parameter():
    model = build_model()
    losses = model.loss(torch.randn(2, 3, 64, 96), [sample(), sample()])
    total(losses).backward()
    assert total(losses) == sum(losses["loss_conf"]) > 0
    assert all(p.grad.isfinite().all() for p in model.parameters())  # which DDP demands


@pytest.mark.parametrize("variance_logit", [-60.0, 0.0])
def test_mixed_precision(variance_logit, device):
    model = build_model().to(device)
    for conv in model.bbox_head.convs_variance:
        torch.nn.init.constant_(conv.bias, variance_logit)
    batch = [sample([[10, 10, 24, 27]]).to(device)] * 2
    with torch.autocast(device):
        loss = total(model.loss(torch.randn(2, 3, 64, 96, device=device), batch))
    loss.backward()
    assert loss.dtype == torch.float32
    assert all(p.grad.isfinite().all() for p in model.parameters())
    by_width = model.bbox_head.convs_variance[2].bias.grad[2]
    assert by_width < -1 if variance_logit else by_width > 0.1


def test_one_seed_starts_both_heads_alike():
    def start(name):
        torch.manual_seed(3)
        return build_model(name).state_dict()

    stock, gaussian = start(STOCK), start("yolo_wlu_tiny_bccd")
    assert all(torch.equal(value, gaussian[key]) for key, value in stock.items())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bbox_head.loss_wh.type": "MSELoss"}, "loss_wh is MSELoss"),
        ({"train_cfg.assigner.type": "MaxIoUAssigner"}, "must be GridAssigner"),
        ({"test_cfg.nms.iou_threshold": 2}, "iou_threshold"),
        ({"type": "WLUDetector", "bbox_head.type": "YOLOV3Head"}, "needs `variances`"),
    ],
)
def test_mistakes_fail_when_the_model_is_built(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build_model(**options)


def test_gaussian_yolov3_weighs_large_boxes_less():
    def loss(weigh):
        torch.manual_seed(0)
        model = build_model(**{"bbox_head.weigh_by_size": weigh})
        return sum(model.loss(torch.ones(2, 3, 64, 96), [sample([[0, 0, 48, 32]])] * 2)["loss_wh"])

    assert (loss(True) / loss(False)).item() == pytest.approx((2 - 0.25) / 2)


def box_gradient_norm(name, variance):
    """How much of what clipping allows the box losses take, on a head that is off by a little."""
    head = build_model(name).bbox_head
    torch.manual_seed(0)
    maps = [(0.3 * torch.randn(1, 24, 256 // s, 256 // s)).requires_grad_() for s in (32, 16, 8)]
    variance_maps = [torch.full_like(each[:, :12], variance).logit() for each in maps]
    outputs = [maps] if name == STOCK else [maps, variance_maps]
    centres, reach = 20 + 200 * torch.rand(60, 2), 6 + 30 * torch.rand(60, 2)
    objects = instances(torch.cat([centres - reach, centres + reach], dim=1))
    losses = head.loss_by_feat(*outputs, [objects], [{}])
    gradients = torch.autograd.grad(sum(losses["loss_xy"] + losses["loss_wh"]), maps)
    return torch.cat([each.flatten() for each in gradients]).norm()


@pytest.mark.parametrize("variance", [0.5, 1 / 12, 0.01, 0.0002])
def test_box_losses_do_not_starve_the_others_under_clipping(variance):
    ratio = box_gradient_norm("yolo_wlu_tiny_bccd", variance) / box_gradient_norm(STOCK, variance)
    assert 0.25 < ratio < 1.5
