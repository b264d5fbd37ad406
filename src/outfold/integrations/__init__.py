"""CrossFit for your own trainer. Nothing here imports torch."""

from outfold.exclusion import Leak
from outfold.integrations.crossfit import CrossFit, Proposal
from outfold.integrations.trl import proposer_reward

__all__ = ["CrossFit", "Leak", "Proposal", "proposer_reward"]
