"""The LightningModules: one way of training to a file."""

TASKS = {
    "pretrain": "hubert_lightning.tasks.masked_prediction.MaskedPrediction",
    "online": "hubert_lightning.tasks.online_clustering.OnlineClustering",
    "ctc": "hubert_lightning.tasks.recognition.Recognition",
    "decoder": "hubert_lightning.tasks.sequence_to_sequence.SequenceToSequence",
    "autoencoder": "hubert_lightning.tasks.autoencoding.Autoencoding",
    "ctc-probe": "hubert_lightning.tasks.ctc_probe.CtcProbe",
    "speaker-probe": "hubert_lightning.tasks.speaker_probe.SpeakerProbe",
}
DEFAULT_TASK = "pretrain"
