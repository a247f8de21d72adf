import pytest

from lapproof.errors import InputError
from lapproof.vehicle.actuators.wiring import output_for
from lapproof.vehicle.car.calibrate import ActuatorCalibration
from lapproof.vehicle.car.settings import load_car


class OwnerOfAnOddCar:
    """Answers from what the car did. The ESC is on channel 0, the servo on 1, and both are reversed."""

    def move(self, car, steering, throttle):
        self.pulses = {
            car.steering.channel: output_for(car.steering, steering),
            car.throttle.channel: output_for(car.throttle, throttle),
        }

    def ask(self, question):
        if "on a stand" in question:
            return "YES\n"
        servo, esc = self.pulses[1], self.pulses[0]
        if "front wheels" in question:
            return "motor ran" if abs(esc - 1540) > 60 else "l" if servo < 1470 else "r"
        if "drive wheels" in question:
            return "f" if esc < 1540 else "b"
        error = {
            "throttle.neutral": (1540 - esc) / 5,
            "steering.centre": (1470 - servo) / 10,
            "steering.left": (1100 - servo) / 10,
            "steering.right": (1850 - servo) / 10,
            "safety.slow_throttle": (esc - 1500) / 6.4,
            "safety.throttle": (esc - 1480) / 6.4,
            "safety.max_throttle": (esc - 1450) / 6.4,
        }[question.split()[0]]
        return ("+" if error > 0 else "-") * min(5, round(abs(error)))


def test_calibration_finds_swapped_channels_both_signs_neutral_and_limits():
    owner = OwnerOfAnOddCar()
    car = ActuatorCalibration(load_car("jetracer"), owner.ask, owner.move).run()
    assert (car.steering.channel, car.throttle.channel, car.throttle.neutral) == (1, 0, 1540)
    assert car.steering.points == pytest.approx((1100, 1470, 1850), abs=5)
    speeds = car.safety.slow_throttle, car.safety.throttle, car.safety.max_throttle
    assert [output_for(car.throttle, speed) for speed in speeds] == pytest.approx([1500, 1480, 1450], abs=4)


def test_nothing_moves_unless_the_wheels_are_said_to_be_up():
    with pytest.raises(InputError, match="on a stand"):
        ActuatorCalibration(load_car("jetracer"), lambda _: "\n", pytest.fail).run()


def test_nonsense_is_asked_again_and_a_value_out_of_range_is_not_taken():
    answers, questions = iter(["yes", "what", "l", "", "+" * 40, "+", "", "", "f", "", "", ""]), []
    car = load_car("f1tenth").changed({"steering.left": 1.0, "steering.right": 0.1}, "test")
    calibrated = ActuatorCalibration(
        car, lambda text: questions.append(text) or next(answers), lambda *_: None
    ).run()
    assert calibrated == car
    assert sum("Not changed" in question for question in questions) == 1
