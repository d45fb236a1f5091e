# The paper's method with a milder score, which on DeepPCB's tuning split kept its mAP and lost less
# AP50. No other loss, weight or fusion did better there; docs/results.md lists what was tried.
_base_ = "./yolo_wlu_d53_416.py"

model = dict(test_cfg=dict(rescore=dict(delta=1e-4)))
