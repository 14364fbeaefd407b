"""Records of trained networks, their serialisation, and the study directory."""
