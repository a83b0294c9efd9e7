"""Every patch to TVM and every workaround for it. Each has a test that fails once TVM no longer needs it."""
