"""The categories of this package's warnings, for ``warnings.filterwarnings(category=...)``."""

from ._public import public


@public()
class GtbenchWarning(UserWarning):
    """The base class of all warnings of this package."""


@public()
class AnnotationWarning(GtbenchWarning):
    """Transcripts or sequences of an annotation were skipped, repaired or not found."""


@public()
class BackendWarning(GtbenchWarning):
    """A back end failed, and ``torch`` replaced it. The results are the same."""


@public()
class CallbackWarning(GtbenchWarning):
    """The Lightning callback did not use a part of a step's output."""


@public()
class DiagnosticWarning(GtbenchWarning):
    """The metric values are probably an artefact of the input, and do not measure the model."""
