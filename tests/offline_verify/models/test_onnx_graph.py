from onnx import helper

from lapproof.offline_verify.models.onnx_graph import upstream


def test_upstream_sorts_the_nodes_follows_branches_and_stops_at_the_starts():
    branch = helper.make_graph([helper.make_node("Neg", ["b"], ["inner"])], "branch", [], [])
    nodes = [
        helper.make_node("If", ["x"], ["c"], then_branch=branch),
        helper.make_node("Relu", ["a"], ["unused"]),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("Relu", ["x"], ["a"]),
    ]
    assert [node.output[0] for node in upstream(nodes, ["c"], ())] == ["a", "b", "c"]
    assert [node.output[0] for node in upstream(nodes, ["c"], ["a"])] == ["b", "c"]
