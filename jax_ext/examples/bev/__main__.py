from jax_ext.examples.bev import main

if __name__ == "__main__":
    main()
