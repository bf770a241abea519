"""Named checks of a build or of anyone's decoder, against a reference that is independent of the compiler."""

from graphbuilder.verification.own_graphs import check_graph
from graphbuilder.verification.report import Report
from graphbuilder.verification.verifier import verify

__all__ = ["Report", "check_graph", "verify"]
