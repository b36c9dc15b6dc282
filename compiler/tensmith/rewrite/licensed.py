"""What a rewrite is written with."""

from tensmith.graph.rewrite.licensed import Declined, Graph, Match, Rebuilder, Rule, define_rewrite

__all__ = ["Declined", "Graph", "Match", "Rebuilder", "Rule", "define_rewrite"]
