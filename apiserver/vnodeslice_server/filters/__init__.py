"""What every request passes before an endpoint sees it: who asks, and may they?"""
