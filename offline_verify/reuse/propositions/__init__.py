"""Reuse by abstraction: Propositions 1, 2, 4, 5 and 6 of Cheng and Yan. Proposition 3 is `reuse.lipschitz`.

state_abstraction    making a proof from a box after each layer
layer_boxes          reusing those boxes: Propositions 1, 2, 4 and 5, and their repair
network_abstraction  making a smaller, abstract network by CEGAR, and reusing it: Proposition 6
"""
