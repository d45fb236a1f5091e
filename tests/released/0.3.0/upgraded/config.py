# While its calibration holds, model.pth adds to model.test_cfg: dict(flip=True, nms=dict(type='MNMS', iou_threshold=0.75))
auto_scale_lr = dict(base_batch_size=4, enable=False)
backend_args = None
calib_dataloader = dict(
    dataset=dict(
        ann_file='calib.json',
        data_prefix=dict(img=''),
        data_root='work_dirs/demo/scenes/',
        metainfo=dict(classes=(
            'warm',
            'cool',
        )),
        type='WLUDataset'))
channels_last = True
custom_imports = dict(imports=[
    'wlu_mmdet',
])
data_preprocessor = dict(
    _scope_='mmdet',
    bgr_to_rgb=True,
    mean=[
        0,
        0,
        0,
    ],
    pad_size_divisor=32,
    std=[
        255.0,
        255.0,
        255.0,
    ],
    type='DetDataPreprocessor')
data_root = 'work_dirs/demo/scenes/'
dataset = dict(
    data_prefix=dict(img=''),
    data_root='work_dirs/demo/scenes/',
    metainfo=dict(classes=(
        'warm',
        'cool',
    )))
dataset_type = 'CocoDataset'
default_hooks = dict(
    checkpoint=dict(
        _scope_='mmdet',
        by_epoch=True,
        interval=10,
        max_keep_ckpts=1,
        type='CheckpointHook'),
    logger=dict(_scope_='mmdet', interval=50, type='LoggerHook'),
    param_scheduler=dict(_scope_='mmdet', type='ParamSchedulerHook'),
    sampler_seed=dict(_scope_='mmdet', type='DistSamplerSeedHook'),
    timer=dict(_scope_='mmdet', type='IterTimerHook'),
    visualization=dict(_scope_='mmdet', type='DetVisualizationHook'))
default_scope = 'mmdet'
env_cfg = dict(
    cudnn_benchmark=False,
    dist_cfg=dict(backend='nccl'),
    mp_cfg=dict(mp_start_method='fork', opencv_num_threads=0))
load_from = None
log_level = 'INFO'
log_processor = dict(
    _scope_='mmdet', by_epoch=True, type='LogProcessor', window_size=50)
model = dict(
    _scope_='mmdet',
    backbone=dict(
        channels=[
            8,
            16,
            24,
        ], out_strides=[
            8,
        ], type='TinyPyramid'),
    bbox_head=dict(
        feat_channels=16,
        in_channels=16,
        num_classes=2,
        stacked_convs=1,
        strides=[
            8,
        ],
        type='YOLOXHead'),
    data_preprocessor=dict(
        batch_augments=None,
        bgr_to_rgb=True,
        mean=[
            128,
            128,
            128,
        ],
        pad_size_divisor=32,
        std=[
            64,
            64,
            64,
        ],
        type='DetDataPreprocessor'),
    neck=None,
    test_cfg=dict(
        correct_edges=False,
        flip=False,
        nms=dict(iou_threshold=0.3, type='nms'),
        rescore=None,
        score_thr=0.01),
    train_cfg=dict(assigner=dict(type='SimOTAAssigner')),
    type='WLUDetector')
optim_wrapper = dict(
    _scope_='mmdet',
    clip_grad=dict(max_norm=35, norm_type=2),
    optimizer=dict(foreach=True, lr=0.006, type='AdamW', weight_decay=0.05),
    type='OptimWrapper')
param_scheduler = [
    dict(by_epoch=False, end=50, start_factor=0.1, type='LinearLR'),
    dict(
        convert_to_iter_based=True,
        eta_min_ratio=0.01,
        type='CosineAnnealingLR'),
]
randomness = dict(seed=0)
resume = False
runner_type = 'WLURunner'
test_cfg = dict(_scope_='mmdet', type='TestLoop')
test_dataloader = dict(
    batch_size=8,
    dataset=dict(
        _scope_='mmdet',
        ann_file='val.json',
        backend_args=None,
        data_prefix=dict(img=''),
        data_root='work_dirs/demo/scenes/',
        metainfo=dict(classes=(
            'warm',
            'cool',
        )),
        pipeline=[
            dict(_scope_='mmdet', backend_args=None, type='LoadImageFromFile'),
            dict(
                _scope_='mmdet',
                keep_ratio=True,
                scale=(
                    128,
                    128,
                ),
                type='Resize'),
            dict(_scope_='mmdet', type='LoadAnnotations', with_bbox=True),
            dict(
                _scope_='mmdet',
                meta_keys=(
                    'img_id',
                    'img_path',
                    'ori_shape',
                    'img_shape',
                    'scale_factor',
                ),
                type='PackDetInputs'),
        ],
        test_mode=True,
        type='WLUDataset'),
    drop_last=False,
    num_workers=0,
    persistent_workers=False,
    sampler=dict(_scope_='mmdet', shuffle=False, type='DefaultSampler'))
test_evaluator = dict(
    _scope_='mmdet',
    ann_file='work_dirs/demo/scenes/val.json',
    backend_args=None,
    metric='bbox',
    type='WLUCocoMetric')
test_pipeline = [
    dict(_scope_='mmdet', backend_args=None, type='LoadImageFromFile'),
    dict(_scope_='mmdet', keep_ratio=True, scale=(
        128,
        128,
    ), type='Resize'),
    dict(_scope_='mmdet', type='LoadAnnotations', with_bbox=True),
    dict(
        _scope_='mmdet',
        meta_keys=(
            'img_id',
            'img_path',
            'ori_shape',
            'img_shape',
            'scale_factor',
        ),
        type='PackDetInputs'),
]
train_cfg = dict(max_epochs=5, type='EpochBasedTrainLoop', val_interval=20)
train_dataloader = dict(
    batch_sampler=None,
    batch_size=8,
    dataset=dict(
        _scope_='mmdet',
        ann_file='train.json',
        backend_args=None,
        data_prefix=dict(img=''),
        data_root='work_dirs/demo/scenes/',
        filter_cfg=dict(filter_empty_gt=True, min_size=32),
        metainfo=dict(classes=(
            'warm',
            'cool',
        )),
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(type='LoadAnnotations', with_bbox=True),
            dict(
                direction=[
                    'horizontal',
                    'vertical',
                    'diagonal',
                ],
                prob=0.75,
                type='RandomFlip'),
            dict(type='PackDetInputs'),
        ],
        type='WLUDataset'),
    num_workers=0,
    persistent_workers=False,
    sampler=dict(_scope_='mmdet', shuffle=True, type='DefaultSampler'))
train_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations', with_bbox=True),
    dict(
        direction=[
            'horizontal',
            'vertical',
            'diagonal',
        ],
        prob=0.75,
        type='RandomFlip'),
    dict(type='PackDetInputs'),
]
tta_model = dict(
    tta_cfg=dict(max_per_img=100, nms=dict(type='MNMS')), type='WLUTTAModel')
val_cfg = dict(_scope_='mmdet', type='ValLoop')
val_dataloader = dict(
    batch_size=8,
    dataset=dict(
        _scope_='mmdet',
        ann_file='val.json',
        backend_args=None,
        data_prefix=dict(img=''),
        data_root='work_dirs/demo/scenes/',
        metainfo=dict(classes=(
            'warm',
            'cool',
        )),
        pipeline=[
            dict(_scope_='mmdet', backend_args=None, type='LoadImageFromFile'),
            dict(
                _scope_='mmdet',
                keep_ratio=True,
                scale=(
                    128,
                    128,
                ),
                type='Resize'),
            dict(_scope_='mmdet', type='LoadAnnotations', with_bbox=True),
            dict(
                _scope_='mmdet',
                meta_keys=(
                    'img_id',
                    'img_path',
                    'ori_shape',
                    'img_shape',
                    'scale_factor',
                ),
                type='PackDetInputs'),
        ],
        test_mode=True,
        type='WLUDataset'),
    drop_last=False,
    num_workers=0,
    persistent_workers=False,
    sampler=dict(_scope_='mmdet', shuffle=False, type='DefaultSampler'))
val_evaluator = dict(
    _scope_='mmdet',
    ann_file='work_dirs/demo/scenes/val.json',
    backend_args=None,
    metric='bbox',
    type='WLUCocoMetric')
vis_backends = [
    dict(_scope_='mmdet', type='LocalVisBackend'),
]
visualizer = dict(
    _scope_='mmdet',
    name='visualizer',
    type='DetLocalVisualizer',
    vis_backends=[
        dict(type='LocalVisBackend'),
    ])

