# A CPU-sized stock FCOS on DeepPCB, to try `wlu upgrade` on.
_base_ = "../_base_/stock_r18_deeppcb.py"

model = dict(
    type="FCOS",
    bbox_head=dict(
        type="FCOSHead",
        strides=[8, 16],
        regress_ranges=[(-1, 32), (32, 1e8)],
        norm_cfg=dict(type="GN", num_groups=8),
    ),
    train_cfg=None,
)
