"""A whole step of the EKF or AGS-EKF as a few CasADi calls, for small plants, where NumPy is all overhead.

It covers the usual step only, and says when it meets another, which the filter's own methods then take.
Both give the same result up to rounding.
"""
