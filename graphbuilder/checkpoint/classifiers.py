"""Whether a checkpoint classifies texts or tokens, and by which labels."""

from graphbuilder.checkpoint.config import Config
from graphbuilder.specs.models import ClassifierSpec, Encoding


def with_classifier(
    encoding: Encoding, config: Config, of_texts: ClassifierSpec, of_tokens: ClassifierSpec
) -> Encoding:
    """The encoding with whichever of a family's two heads the config's architecture names, if any."""
    architectures, names = (
        list(map(str, config.typed("architectures", list, []))),
        config.typed("id2label", dict, {}),
    )
    labels = config.integer("num_labels", len(names) or 2)
    if any(name.endswith("ForSequenceClassification") for name in architectures):
        return encoding.replace(labels=labels, classifier=of_texts)
    if any(name.endswith("ForTokenClassification") for name in architectures):
        encoding = encoding.replace(labels=labels)
        named = [str(names.get(str(label), f"LABEL_{label}")) for label in range(labels)]
        return encoding.replace(classifier=of_tokens.replace(over="each", names=named))
    return encoding
