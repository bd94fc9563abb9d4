"""The image that the test bed built from images/Containerfile."""

from tests.cluster.api import IMAGE
from tests.cluster.project import restricted


def test_the_image_runs_the_node_command_under_any_uid_and_has_the_rdma_libraries(empty_project):
    script = """
        python3 -m trainlane.node --help
        python3 -c 'import boto3, ctypes, getpass; ctypes.CDLL("libibverbs.so.1"); print("user", getpass.getuser())'
        echo "uid $(id -u) gid $(id -g)"; stat -c '%n %a %g' "$HOME" /workspace; ls /etc/libibverbs.d
        touch "$HOME/file" || true
    """
    container = {"name": "main", "image": IMAGE, "command": ["sh", "-ec", script]}
    empty_project.admit({"name": "look"}, restricted({"restartPolicy": "Never", "containers": [container]}))
    code, log = empty_project.end_of("look"), empty_project.log("look")
    assert code == 0, log
    assert "usage: python -m trainlane.node" in log and "mlx5.driver" in log
    assert f"uid {empty_project.uid} gid 0" in log and "user trainlane" in log and "Read-only file system" in log
    assert "/home/trainlane 2775 0" in log and "/workspace 2775 0" in log
