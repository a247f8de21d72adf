"""The types of message that are read. Their definitions are ROS's own: those in a bag are never parsed."""

from __future__ import annotations

from functools import cache
from typing import Any

from lapproof.vehicle.recordings.bags.storage import ZSTD_MAGIC, Buffer, Topic, unpack

RAW, COMPRESSED = "sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage"
ACKERMANN, ACKERMANN_STAMPED = "ackermann_msgs/msg/AckermannDrive", "ackermann_msgs/msg/AckermannDriveStamped"
TWIST, TWIST_STAMPED = "geometry_msgs/msg/Twist", "geometry_msgs/msg/TwistStamped"
IMAGES = (RAW, COMPRESSED)
COMMANDS = (ACKERMANN, ACKERMANN_STAMPED, TWIST, TWIST_STAMPED)
SERIALISATIONS = ("cdr", "ros1")

_ACKERMANN_FIELDS = ("steering_angle", "steering_angle_velocity", "speed", "acceleration", "jerk")


def deserialise(topic: Topic, content: Buffer) -> Any:
    """The message, or None if it is damaged."""
    is_ros1 = topic.serialisation == "ros1"
    if not is_ros1 and content[:4] == ZSTD_MAGIC:  # rosbag2's --compression-mode message
        content = unpack(bytes(content), "zstd")
    store = _typestore(is_ros1)
    try:
        return (store.deserialize_ros1 if is_ros1 else store.deserialize_cdr)(content, topic.type)
    except Exception:  # the generated code raises whatever a wrong length leads to
        return None


@cache
def _typestore(is_ros1: bool) -> Any:
    from rosbags.typesys import Stores, get_types_from_msg, get_typestore

    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    store.register(
        get_types_from_msg("\n".join(f"float32 {name}" for name in _ACKERMANN_FIELDS), ACKERMANN)
        | get_types_from_msg("std_msgs/Header header\nAckermannDrive drive", ACKERMANN_STAMPED)
    )
    return store
