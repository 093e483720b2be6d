"""The edgectl toolchain. Its only public module is `edgectl.testing`."""
