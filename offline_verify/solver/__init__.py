"""The search for proofs and counterexamples. It is not trusted: `audit` checks whatever it finds.

Bounds
    ibp               interval bound propagation (IBP), and ReluVal's symbolic intervals
    relaxation        pre-activation bounds, and the linear relaxations of ReLU, tanh and ELU
    crown             CROWN (DeepPoly): back-substitution through those relaxations
    alpha_beta_crown  alpha-CROWN and beta-CROWN: the duals, their bound and their optimiser
    root              the pre-activation bounds of a whole box, by CROWN or alpha-CROWN
    lp                the LP relaxation of one subproblem
    implications      the bounds that fixing one ReLU's sign implies for the others
    output_bounds     a network's outputs by each kind of bound; `one_pass` decides a problem by one alone

Counterexamples
    pgd               the PGD attack

Branch and bound
    bab               `solve`, the entry point, with its `Budget` and its main loop
    batch             bounding one batch of subproblems
    branching         which input or unstable ReLU to split
    tree              the search tree, and the claim that it becomes
    parallel          subtrees grown by workers

`layout` arranges the network and the specification for batches, `deadline` says how work keeps to its time
limit, and `result` records what was tried.

A specification is a disjunction of unsafe conjunctions (a region's `cases`). Each *disjunct* has *rows*
`outputs @ y + inputs @ x <= limits`. A row's *margin* is its left side less its right, and a point's margin
is the largest of its rows': at most 0 is unsafe. A neuron has pre-activation z and post-activation h.
"""
