"""From labelled dialogues to the stages that the loop runs."""
