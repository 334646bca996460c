"""``mmrl audit``: which tokens changed the chance of a right answer, and which credit rules find them."""

from mmrl.audit.report import Report
from mmrl.audit.run import audit

__all__ = ["Report", "audit"]
