"""Named starting points, which flags override."""

from fedjax_act.study.config import Config

PRESETS = {
    "paper": Config(),
    "quick": Config(
        dataset="digits",
        crop_padding=0,
        flip=False,
        clients=20,
        participation=0.25,
        alpha=0.5,
        rounds=20,
        local_epochs=2,
        batch_size=12,
        lr=0.02,
        lr_milestones=(),
    ),
}
