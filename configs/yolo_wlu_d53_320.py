# The paper's model and training, tested at 320 px. It shares checkpoints with the 416 px config.
_base_ = "./yolo_wlu_d53_416.py"

test_pipeline = _base_.test_pipeline
test_pipeline[1]["scale"] = (320, 320)
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader
