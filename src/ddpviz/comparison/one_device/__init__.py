"""Do the ranks get the gradient that one device would get from all their examples?

The ranks run first, and each writes a tape: its examples, its random draws, and what each stage of a step
computed. One device then runs with the tapes played back into it. `stages.py` compares the two.
"""
