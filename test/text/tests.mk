TEXT_DRIVERS := $(BUILD)/test/text/encode $(BUILD)/test/text/resolve
TEST_DRIVERS += $(TEXT_DRIVERS)

$(TEXT_DRIVERS): %: %.o $(BUILD)/libdeltad.a
	$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $^ $(LDLIBS)
