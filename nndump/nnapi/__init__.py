"""NNAPI's operands, model summaries, memory pools and accuracy criteria."""
