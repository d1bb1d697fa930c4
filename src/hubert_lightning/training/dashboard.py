"""The wandb dashboard, as code."""

from typing import Any

from hubert_lightning.errors import UserError
from hubert_lightning.training.wandb_run import STEP_KEY, has_login, user_mode, user_settings

# Sections, their panels, and each panel's keys.
CURVES = {
    "Pre-training": {
        "Loss": ["train/loss", "valid/loss"],
        "Masked accuracy and its baseline": [
            "train/masked_accuracy",
            "valid/masked_accuracy",
            "valid/commonest_unit_accuracy",
        ],
        "Unmasked accuracy": ["valid/unmasked_accuracy"],
        "Units predicted": ["train/predicted_used_units"],
        "Entropy of predictions, in bits": ["train/predicted_entropy_bits"],
    },
    "Recognition": {
        "Error rates": ["valid/wer", "valid/cer"],
        "A decoder's accuracy": ["train/accuracy", "valid/accuracy"],
    },
    "Optimiser": {
        "Learning rate": ["train/learning_rate"],
        "Gradient norm": ["train/gradient_norm"],
        "Updates skipped": ["train/skipped_updates"],
    },
    "Speed": {
        "Audio-seconds per second": ["speed/audio_seconds_per_second"],
        "Share of time waiting for data": ["speed/data_wait_share"],
        "Model FLOP utilisation": ["speed/model_flop_utilisation"],
    },
}
BARS = {
    "PNMI": ["evaluate/pnmi"],
    "Frame accuracy and its baseline": ["evaluate/frame_accuracy", "evaluate/commonest_phone_accuracy"],
    "Purity": ["evaluate/phone_purity", "evaluate/cluster_purity"],
    "Units in use": ["evaluate/used_units"],
    "Held-out quantisation error": ["cluster/held_out_error"],
}


def workspace(entity: str, project: str) -> Any:
    try:
        from wandb_workspaces import workspaces
        from wandb_workspaces.reports.v2 import BarPlot, LinePlot
    except ImportError:
        raise UserError("The dashboard needs the `dashboard` extra: pip install wandb-workspaces") from None
    sections: dict[str, list[Any]] = {
        name: [LinePlot(title=title, x=STEP_KEY, y=list(keys)) for title, keys in panels.items()]
        for name, panels in CURVES.items()
    }
    sections["Units by round"] = [BarPlot(title=title, metrics=list(keys)) for title, keys in BARS.items()]
    opened = [workspaces.Section(name=name, panels=panels, is_open=True) for name, panels in sections.items()]
    return workspaces.Workspace(entity=entity, project=project, name="hubert-lightning", sections=opened)


def dashboard(entity: str, project: str = "hubert-lightning") -> str:
    """Save the dashboard as a view in a wandb project, and print its address. It needs a login.

    Args:
        entity: The team or user that owns the project.
        project: The project.
    """
    if (mode := user_mode()) in ("offline", "disabled"):
        raise UserError(f"wandb is set to {mode}. To save the dashboard all the same, put WANDB_MODE=online first.")
    try:
        if not has_login():
            raise UserError(f"wandb has no login for {user_settings().base_url}. Run `wandb login`.")
        return workspace(entity, project).save().url
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"wandb could not save the dashboard to {entity}/{project}: {error}") from error
