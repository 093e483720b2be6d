# Builds edgectl_vale.ko against the netmap that is installed: make NETMAP=FOLDER
# That is the folder with its netmap.ko, Module.symvers and netmap_linux_config.h.
NETMAP_SOURCE ?= $(NETMAP)
KERNEL ?= /lib/modules/$(shell uname -r)/build

modules clean:
	$(if $(wildcard $(NETMAP)/Module.symvers),,$(error give NETMAP=FOLDER, where netmap was built))
	$(MAKE) -C $(KERNEL) M=$(CURDIR) NETMAP=$(abspath $(NETMAP)) NETMAP_SOURCE=$(abspath $(NETMAP_SOURCE)) \
		KBUILD_EXTRA_SYMBOLS=$(abspath $(NETMAP))/Module.symvers $@

.PHONY: modules clean
