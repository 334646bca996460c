"""Teachers score the policy's completions. Each is some weights, and a prompt that may show more than the policy's."""

from mmrl.teachers.teacher import RoutedTeacher, Teacher

__all__ = ["RoutedTeacher", "Teacher"]
